"""Kernels for the product of activations x [..., in] and a weight [out, in]. The result has the type of x.

On a CPU, `W @ x.T` is much faster than `x @ W.T` for few tokens. The optimization barriers stop XLA from rewriting one
as the other.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier
from jax.typing import DTypeLike

from blockzoo.ops.quantized import Weight, widen
from blockzoo.sharding.mesh import current_mesh

Matmul = Callable[[Array, Weight], Array]
Axes = tuple[int, int]
Dot = Callable[[Array, Array, Axes], Array]

_FEW_TOKENS = 128  # up to this many, the weight goes on the left


def precision_for(dtype: DTypeLike) -> AbstractContextManager:
    """Asks for true float32 products, unless the user set a precision. A TPU defaults to bfloat16, a GPU to TF32."""
    is_open = jnp.dtype(dtype) == jnp.float32 and jax.default_matmul_precision.value is None
    return jax.default_matmul_precision("highest") if is_open else nullcontext()


def plain_dot(left: Array, right: Array, axes: Axes) -> Array:
    """The product in float32, summed along one axis of each. `right` may have more than two, if that is its last."""
    return jnp.tensordot(left, right, ([axes[0]], [axes[1]]), preferred_element_type=jnp.float32)


def plain_matmul(x: Array, weight: Weight) -> Array:
    with precision_for(x.dtype):
        return jnp.einsum("...i,oi->...o", *widen(x, weight))


def cpu_matmul(x: Array, weight: Weight) -> Array:
    if current_mesh() is not None:  # flattening would merge axes that the mesh splits
        return plain_matmul(x, weight)
    return _on_flat_tokens(_dot, *widen(x, weight))


def cpu_bfloat16_matmul(x: Array, weight: Weight) -> Array:
    """Float32 arithmetic that reads a bfloat16 weight as it is stored, which halves the memory traffic.

    It needs YNNPACK, so it is for programs that are compiled for decoding.
    """
    if not isinstance(weight, Array) or (weight.dtype, x.dtype) != (jnp.bfloat16, jnp.float32):
        return cpu_matmul(x, weight)
    return _on_flat_tokens(_sum_of_products, x, weight)


def _on_flat_tokens(kernel: Callable[[Array, Array], Array], x: Array, weight: Array) -> Array:
    """Call a kernel on [tokens, in]. With more axes, the weight's gradient would need a slow transpose."""
    y = kernel(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight)
    return y.reshape(*x.shape[:-1], len(weight))


def _dot(x: Array, weight: Array) -> Array:
    tokens = len(x)
    if tokens == 1:
        return optimization_barrier(weight @ optimization_barrier(x[0]))[None]
    if not 1 < tokens <= _FEW_TOKENS:
        return jnp.einsum("ni,oi->no", x, weight)
    width = max(1 << (tokens - 1).bit_length(), 4) if tokens < 16 else tokens  # kernels are quickest at 4, 8, 16...
    columns = optimization_barrier(jnp.pad(x, [(0, width - tokens), (0, 0)]).T)
    return optimization_barrier(weight @ columns).T[:tokens]


def _sum_of_products(x: Array, weight: Array) -> Array:
    """The product as a multiply-and-sum, into which YNNPACK fuses the cast to float32. It does not for a dot."""
    x, weight = optimization_barrier((x, weight))  # or XLA might move the cast out of the decoding loop
    wide = weight.astype(x.dtype)
    if len(x) == 1:
        return optimization_barrier((wide * x).sum(-1))[None]
    return optimization_barrier((wide[:, None] * x).sum(-1)).T
