"""Try a fused kernel on this device before it is used. One may need a newer card or another JAX.

A trial compares the kernel with a plain spelling in float32. An error is relative to the largest value of its array.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention import FUSED_KERNELS, Kernel
from blockzoo.ops.attention.dense import dense
from blockzoo.ops.experts import grouped, swiglu
from blockzoo.ops.experts.tiles import ExpertKernel
from blockzoo.ops.matmul import plain_matmul

log = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}
_SINK_FEATURES = 8  # a kernel without sinks needs room for them in its heads


@cache
def attention_works(name: str, head_size: int) -> bool:
    """Whether a fused attention kernel passes its trial on this device, for heads of up to this size."""
    error = partial(attention_error, FUSED_KERNELS[name].function, size=head_size - _SINK_FEATURES)
    return _passes(f"The {name} attention kernel", error)


@cache
def experts_work() -> bool:
    return _passes("tokamax's kernel for experts", partial(experts_error, grouped.tokamax))


def _passes(subject: str, error_of: Callable[[str], float]) -> bool:
    try:
        with ThreadPoolExecutor(1) as pool:  # the caller may be tracing on a mesh, which JAX keeps for each thread
            error = pool.submit(error_of, "bfloat16").result()
        if error <= TOLERANCES["bfloat16"]:
            return True
        reason = f"its results are off by {error:.1e}"
    except Exception as failure:  # each compiler has errors of its own
        reason = str(failure).partition("\n")[0][:200]
    log.warning("%s fails on this device (%s), so a slower one serves.", subject, reason)
    return False


def attention_error(kernel: Kernel, dtype: str, length: int = 600, size: int = 128, window: int | None = None) -> float:
    """An attention kernel's error, on a text and a canvas for each of its blocks."""
    half = length // 2
    index = np.arange(length, dtype=np.int32)[None]
    position = index % half
    fields = 0 * index, position, position // 4, (index >= half) * (1 + position // 4)

    def attend(function: Kernel, query: Array, key: Array, value: Array, sinks: Array, fields: Any) -> Array:
        slots = Slots(*fields)
        return function(query * size**-0.5, key, value, slots, slots, window, sinks.astype(jnp.float32))

    inputs = _normal((1, 2, 2, length, size), (1, 2, length, size), (1, 2, length, size), (2, 2))
    return error_of(partial(attend, kernel), partial(attend, dense), dtype, inputs, fields)


def experts_error(kernel: ExpertKernel, dtype: str, tokens: int = 300, size: int = 256) -> float:
    """An expert kernel's error, with an expert that no token picks, and choices that are skipped."""
    count = 4
    chosen = np.argsort(np.random.default_rng(0).random((tokens, count)))[:, :2].astype(np.int32) + 1

    def mixed(x: Array, gates: Array, weights: Array, chosen: Array) -> Array:
        return kernel(swiglu, plain_matmul, 128, tuple(weights * size**-0.5), x, gates, chosen)

    def by_all(x: Array, gates: Array, weights: Array, chosen: Array) -> Array:
        gate, up, down = weights.mT * size**-0.5
        each = (jax.nn.silu(x @ gate) * (x @ up)) @ down
        return jnp.einsum("end,nke,nk->nd", each, jax.nn.one_hot(chosen, count), gates)

    return error_of(mixed, by_all, dtype, _normal((tokens, size), chosen.shape, (3, count, size, size)), chosen)


def error_of(
    kernel: Callable[..., Array],
    plain: Callable[..., Array],
    dtype: str,
    inputs: list[np.ndarray],
    integers: Any,
) -> float:
    """The largest error of the output and of its gradients. Both functions take the `inputs`, and then `integers`."""

    def results(function: Callable[..., Array], dtype: str) -> Any:
        def summed(inputs: list[Array], integers: Any) -> tuple[Array, Array]:
            output = function(*(x.astype(dtype) for x in inputs), integers).astype(jnp.float32)
            return jnp.square(output).sum(), output

        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            program = jax.jit(jax.grad(summed, has_aux=True)).lower(inputs, integers)
        return map(np.asarray, jax.tree.leaves(program.compile()(inputs, integers)))

    pairs = zip(results(kernel, dtype), results(plain, "float32"), strict=True)
    return float(np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs]))


def _normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]
