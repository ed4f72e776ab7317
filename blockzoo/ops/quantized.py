"""The forms in which a matmul kernel may get its weight [out, in]. `astype` makes a plain array of each."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

_LARGEST_INT8 = 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weight:
    """Each row is its `values` times its scale."""

    values: Array  # [..., out, in]
    scales: Array  # [..., out], in float32
    checksum: Array  # of the weight that was rounded, so that a draft head still knows its base

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def astype(self, dtype: DTypeLike) -> Array:
        return (self.values * self.scales[..., None]).astype(dtype)

    def __getitem__(self, index: Any) -> "Int8Weight":
        """Along the first axis."""
        return Int8Weight(self.values[index], self.scales[index], self.checksum)


Stored: TypeAlias = Array | Int8Weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneOf:
    """One matrix of a stack [count, out, in], which a kernel may read without copying it."""

    stack: Stored
    index: Array

    def astype(self, dtype: DTypeLike) -> Array:
        return self.stack[self.index].astype(dtype)


Weight: TypeAlias = Stored | OneOf


@jax.jit
def to_int8(weight: Array) -> Int8Weight:
    """Round to the nearest of 255 even steps, which end at each row's largest magnitude."""
    wide = weight.astype(jnp.float32)
    # A vectorised maximum may skip NaN, which would then be rounded to 0 and never show.
    scales = jnp.where(jnp.isnan(wide), jnp.inf, jnp.abs(wide)).max(axis=-1) / _LARGEST_INT8
    values = jnp.round(wide / jnp.where(scales > 0, scales, 1)[..., None])
    return Int8Weight(values.astype(jnp.int8), scales, checksum_of(weight))


@jax.jit
def checksum_of(weight: Stored) -> Array:
    """The sum of each value's bfloat16 bits times an odd number given by its index, modulo 2 ** 32.

    Any mesh gives the same. Draft heads store a hash of these, so it must never change.
    """
    if isinstance(weight, Int8Weight):
        return weight.checksum
    bits = jax.lax.bitcast_convert_type(weight.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
    for axis in range(weight.ndim):
        bits *= jax.lax.broadcasted_iota(jnp.uint32, weight.shape, axis) * (2 * 40503 ** (axis % 2) + 4 * axis) + 1
    return bits.sum(dtype=jnp.uint32)
