"""The product of activations and a weight matrix. On the CPU, the way it is spelled decides its speed.

The barriers keep XLA from folding a spelling back into the plain one.
"""

import math
from functools import cache

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from blockzoo.ops.backend import compiled, on_cpu
from blockzoo.sharding.mesh import current_mesh

# Up to this many tokens, the CPU backend computes W @ x.T much faster than x @ W.T.
_FEW_TOKENS = 128

# True while tracing a program that is compiled for decoding, and then only if `can_read_bfloat16`.
reading_bfloat16 = jax.make_user_context(False)


def project(x: Array, weight: Array) -> Array:
    """x [..., in] times weight [out, in], in the type of x."""
    if not on_cpu() or current_mesh() is not None:
        return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))
    # With more axes, the weight's gradient would need a slow transpose.
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if reading_bfloat16.value and (weight.dtype, x.dtype) == (jnp.bfloat16, jnp.float32):
        y = _widened_as_read(rows, weight)
    else:
        y = _dot(rows, weight.astype(x.dtype))
    return y.reshape(*x.shape[:-1], len(weight))


@cache
def can_read_bfloat16() -> bool:
    """Whether this compiler makes one kernel of `_widened_as_read`. If not, it would store every term of the sums."""
    if not on_cpu():
        return False
    rows, weight = jax.ShapeDtypeStruct((4, 512), jnp.float32), jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    memory = compiled(jax.jit(_widened_as_read).lower(rows, weight), is_decoding=True).memory_analysis()
    return memory is not None and memory.temp_size_in_bytes < weight.size


def _dot(rows: Array, weight: Array) -> Array:
    tokens = len(rows)
    if tokens == 1:
        return optimization_barrier(weight @ optimization_barrier(rows[0]))[None]
    if not 1 < tokens <= _FEW_TOKENS:
        return jnp.einsum("ni,oi->no", rows, weight)
    width = max(1 << (tokens - 1).bit_length(), 4) if tokens < 16 else tokens  # kernels are quickest at 4, 8, 16...
    columns = optimization_barrier(jnp.pad(rows, [(0, width - tokens), (0, 0)]).T)
    return optimization_barrier(weight @ columns).T[:tokens]


def _widened_as_read(rows: Array, weight: Array) -> Array:
    """Float32 arithmetic on half the bytes. YNNPACK takes the cast into a sum of products, but not into a dot."""
    rows, weight = optimization_barrier((rows, weight))  # or the cast might be moved out of the decoding loop
    wide = weight.astype(rows.dtype)
    if len(rows) == 1:
        return optimization_barrier((wide * rows).sum(-1))[None]
    return optimization_barrier((wide[:, None] * rows).sum(-1)).T
