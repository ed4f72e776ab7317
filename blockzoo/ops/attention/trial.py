"""Try a fused kernel on this device before it becomes the default. One may need a newer card or another JAX."""

import logging
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention import FUSED_KERNELS, Kernel, dense

log = logging.getLogger(__name__)

TOLERANCES = {"float32": 1e-4, "bfloat16": 4e-2}


def error_of(kernel: Kernel, dtype: str, length: int = 600, size: int = 128, window: int | None = None) -> float:
    """The largest error of the output and of the gradients, each relative to the largest value of dense attention."""
    rng, half = np.random.default_rng(0), length // 2
    shapes = (1, 2, 2, length, size), (1, 2, length, size), (1, 2, length, size), (2, 2)
    query, key, value, sinks = (rng.normal(size=shape).astype(np.float32) for shape in shapes)

    def results(function: Kernel, dtype: str) -> Any:
        def summed(*arrays: Any) -> tuple[Any, Any]:
            slots = Slots.at(jnp.arange(length)[None] % half, block_size=4)  # a text, and a canvas for each block
            slots = slots._replace(canvas=(jnp.arange(length) >= half) * (1 + slots.block))
            query, key, value = (x.astype(dtype) for x in arrays[:3])
            mixed = function(query, key, value, slots, slots, window, arrays[3]).astype(jnp.float32)
            return jnp.sin(mixed).sum(), mixed

        inputs = query * size**-0.5, key, value, sinks
        with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
            program = jax.jit(jax.grad(summed, (0, 1, 2, 3), has_aux=True)).lower(*inputs).compile()
        return map(np.asarray, jax.tree.leaves(program(*inputs)))

    pairs = zip(results(kernel, dtype), results(dense.dense, "float32"), strict=True)
    return float(np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs]))


@cache
def works(name: str) -> bool:
    try:
        if (error := error_of(FUSED_KERNELS[name].function, "bfloat16")) <= TOLERANCES["bfloat16"]:
            return True
        reason = f"its results are off by {error:.1e}"
    except Exception as failure:  # each compiler has errors of its own
        reason = str(failure).partition("\n")[0][:200]
    log.warning("The %s attention kernel fails on this device (%s), so a slower one serves.", name, reason)
    return False
