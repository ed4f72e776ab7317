"""The formats in which a weight [out, in] is stored. To add one, subclass `QuantizedWeight`, as int4.py does.

A plain array is passed around as it is, and `format_of` gives it the same methods as a quantized weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from blockzoo.sharding.mesh import HEADS
from blockzoo.sharding.specs import Partition, constrain, spec

_LARGEST_INT8 = 127

# Takes the name of a handler in handlers.cc and the arrays of a stack, and gives a product [tokens, out].
NativeProduct = Callable[..., Array]


@dataclass(frozen=True)
class WeightFormat:
    """What layers and kernels need of a stored weight. The base class is the plain format, which has no scales."""

    values: Array  # [..., out, in]

    block: ClassVar[tuple[int, int]] = 1, 1  # the outputs and inputs that are stored together, which no mesh can part

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def astype(self, dtype: DTypeLike) -> Array:
        return self.values.astype(dtype)

    def matmul(self, kernel: NativeProduct, index: Array | int) -> Array:
        """The product with the matrix at `index`, by a native kernel that reads it as it is stored."""
        return kernel("matmul", self.values.reshape(-1, *self.shape[-2:]))

    def rows(self, token_ids: Array) -> Array:
        """Looks up embeddings. Under jit an id cannot be checked, so one outside the table gives NaN."""
        return _take(self.values, token_ids)

    def widen(self, x: Array) -> tuple[Array, Array]:
        """x, and the weight as a plain array of x's type, for a kernel that cannot read the format."""
        return x, self.astype(x.dtype)

    def specs(self, partition: Partition) -> Any:
        """The partition specs of the stored arrays, if `partition` splits the weight's dimensions."""
        return spec(*partition)

    def checksum(self) -> Array:
        """The sum of each value's bfloat16 bits times an odd number given by its index, modulo 2 ** 32.

        Any mesh gives the same. Draft heads store a hash of these, so it must never change.
        """
        bits = jax.lax.bitcast_convert_type(self.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
        for axis in range(bits.ndim):
            bits *= jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * (2 * 40503 ** (axis % 2) + 4 * axis) + 1
        return bits.sum(dtype=jnp.uint32)


@dataclass(frozen=True)
class QuantizedWeight(WeightFormat):
    """Integers with scales. Every array but the checksum leads with the axes of the stack, if it is one."""

    original_checksum: Array  # of the weight before rounding, so that a draft head still knows its base

    def __getitem__(self, index: Any) -> Self:
        """Indexes the first axis of a stack."""
        return replace(self, **{name: x[index] for name, x in vars(self).items() if name != "original_checksum"})

    def widen(self, x: Array) -> tuple[Array, Array]:
        # Without the barrier, XLA might widen the weight once, and keep that copy for the whole decoding loop.
        x, weight = jax.lax.optimization_barrier((x, self))
        return x, weight.astype(x.dtype)

    def checksum(self) -> Array:
        return self.original_checksum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weight(QuantizedWeight):
    """Each row is its int8 `values` times its scale."""

    scales: Array  # [..., out], in float32

    def astype(self, dtype: DTypeLike) -> Array:
        return (self.values * self.scales[..., None]).astype(dtype)

    def matmul(self, kernel: NativeProduct, index: Array | int) -> Array:
        return super().matmul(kernel, index) * self.scales.reshape(-1, self.shape[-2])[index]

    def rows(self, token_ids: Array) -> Array:
        return _take(self.values, token_ids) * _take(self.scales, token_ids)[..., None]

    def specs(self, partition: Partition) -> Any:
        specs: tuple[Any, ...] = spec(*partition), spec(), spec(*partition[: len(self.shape) - 1])
        return Int8Weight(*specs)


Stored: TypeAlias = Array | QuantizedWeight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OneOf:
    """One matrix of a stack [count, out, in], which a kernel may read without copying it."""

    stack: Stored
    index: Array

    def astype(self, dtype: DTypeLike) -> Array:
        return self.stack[self.index].astype(dtype)


Weight: TypeAlias = Stored | OneOf


def format_of(weight: Stored) -> WeightFormat:
    return weight if isinstance(weight, WeightFormat) else WeightFormat(weight)


def widen(x: Array, weight: Weight) -> tuple[Array, Array]:
    """`WeightFormat.widen`, for any weight that a matmul may get."""
    return (x, weight.astype(x.dtype)) if isinstance(weight, OneOf) else format_of(weight).widen(x)


@jax.jit
def to_int8(weight: Array) -> Int8Weight:
    """Round to the nearest of 255 even steps, which end at each row's largest magnitude."""
    wide = weight.astype(jnp.float32)
    # A vectorised maximum may skip NaN, which would then be rounded to 0 and never show.
    scales = jnp.where(jnp.isnan(wide), jnp.inf, jnp.abs(wide)).max(axis=-1) / _LARGEST_INT8
    values = jnp.round(wide / jnp.where(scales > 0, scales, 1)[..., None])
    return Int8Weight(values.astype(jnp.int8), checksum_of(weight), scales)


@jax.jit
def checksum_of(weight: Stored) -> Array:
    return format_of(weight).checksum()


def _take(table: Array, token_ids: Array) -> Array:
    return constrain(table, HEADS).at[token_ids].get(mode="fill", wrap_negative_indices=False)
