"""Weights in 4.5 bits: 4 for each value, and a step and a zero point of 8 bits each for every group of 32 in a row.

    weight[o, i] = row_scales[o] * column_scales[i] * step[o, i // 32] * (value[o, i] - zero[o, i // 32] / 16)

Trained columns are small where their inputs are large. Scaling them to one size therefore rounds most finely where an
error costs most, and needs no calibration data (SINQ, Müller and others, 2025).
Shapes: b blocks of 16 rows, r rows in a block, g groups, e the entries of a group.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from jax.typing import DTypeLike

from blockzoo.ops.cpu.native import NativeKernels
from blockzoo.ops.quantized import NativeProduct, QuantizedWeight, checksum_of, to_int8
from blockzoo.sharding.mesh import WHOLE
from blockzoo.sharding.specs import Partition, spec

_ROWS, _GROUP = 16, 32  # of a block, as in kernels.h
_LARGEST = 15
_FIRST_STEPS = 15.6  # in a group's range. The extremes are clipped a little, so that the rest is rounded more finely.
_FITS = 2  # rounds of least squares; more gain nothing


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int4Weight(QuantizedWeight):
    """`values` is [..., b, g, 256]. Byte (word, row, at) of a block has entry 4 * word + at, and above it 16 later."""

    groups: Array  # [..., b, g, 32]: the steps of a block's rows, and then their zero points
    row_scales: Array  # [..., out], in float32
    column_scales: Array  # [..., in], likewise

    block = _ROWS, _GROUP

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.row_scales.shape, self.column_scales.shape[-1]

    def astype(self, dtype: DTypeLike) -> Array:
        halves = jnp.stack([self.values & _LARGEST, self.values >> 4])
        values = rearrange(halves, "half ... b g (word r at) -> ... (b r) g (half word at)", word=4, at=4)
        step, zero = rearrange(self.groups.astype(jnp.float32), "... b g (two r) -> two ... (b r) g 1", two=2)
        weight = (values - zero / 16) * (step * self.row_scales[..., None, None])
        return (weight.reshape(self.shape) * self.column_scales[..., None, :]).astype(dtype)

    def matmul(self, kernel: NativeProduct, index: Array | int) -> Array:
        arrays = self.values, self.groups, self.row_scales, self.column_scales
        return kernel("matmul_int4", *(x if len(self.shape) == 3 else x[None] for x in arrays))

    def rows(self, token_ids: Array) -> Array:
        raise NotImplementedError("A row is spread over blocks, so embeddings are stored in int8.")

    def specs(self, partition: Partition) -> Any:
        *stack, rows, columns = (*partition, WHOLE, WHOLE, WHOLE)[: len(self.shape)]
        specs: tuple[Any, ...] = spec(*partition), spec(), spec(*partition), spec(*stack, rows), spec(*stack, columns)
        return Int4Weight(*specs)


@partial(jax.jit, static_argnums=1)
def to_int4(weight: Array, kernels: NativeKernels | None = None) -> QuantizedWeight:
    """Round a matrix, or each of a stack. One that does not divide into blocks is rounded to int8."""
    if weight.shape[-2] % _ROWS or weight.shape[-1] % _GROUP:
        return to_int8(weight)
    wide = weight.astype(jnp.float32)
    sizes = _rms(wide / _rms(wide, axis=-1), axis=-2)  # about 1. NaN and infinity show here.
    # On SmolLM2, this power of 1.5 gives 5 to 20% less KL divergence than a power of 1.
    # The clip keeps a column of almost zeros from taking its group's whole range.
    column_scales = sizes * jnp.sqrt(jnp.clip(sizes, 1 / 4, 2))
    wide /= column_scales
    if kernels:  # XLA takes a minute for a billion weights on a CPU
        values, groups, row_scales = kernels.call("round_int4", jax.eval_shape(_rounded, wide), wide)
    else:
        values, groups, row_scales = _rounded(wide)
    return Int4Weight(values, checksum_of(weight), groups, row_scales, column_scales[..., 0, :])


def _rounded(weight: Array) -> tuple[Array, Array, Array]:
    """The values, groups and row scales. round_int4.h has the same steps and constants."""
    # With a group's entries on the first axis, its sums are those of whole vectors.
    entries = rearrange(weight, "... o (g e) -> e ... o g", e=_GROUP)
    step, mean_value = _fitted(entries)
    row_scales = step.max(axis=-1, keepdims=True) / 255
    steps = jnp.maximum(jnp.round(step / row_scales), 1)
    entries /= steps * row_scales
    zeros = jnp.clip(jnp.round(16 * (mean_value - entries.mean(axis=0))), 0, 255)

    values = _nearest(entries + zeros / 16).astype(jnp.uint8)
    packed = values[: _GROUP // 2] | values[_GROUP // 2 :] << 4
    return (
        rearrange(packed, "(word at) ... (b r) g -> ... b g (word r at)", at=4, r=_ROWS),
        rearrange(jnp.stack([steps, zeros]).astype(jnp.uint8), "two ... (b r) g -> ... b g (two r)", r=_ROWS),
        row_scales[..., 0],
    )


def _fitted(entries: Array) -> tuple[Array, Array]:
    """Each group's step, and the mean of its values. Rounding and a regression on the rounded values take turns."""
    low = jnp.minimum(entries.min(axis=0), 0)  # a zero point lies within the range
    high = jnp.maximum(entries.max(axis=0), 0)
    step = jnp.maximum((high - low) / _FIRST_STEPS, 1e-30)
    mean = entries.mean(axis=0)
    mean_value = _LARGEST / 2 + (mean - (high + low) / 2) / step
    for _ in range(_FITS):
        values = _nearest((entries - mean) / step + mean_value)
        mean_value = values.mean(axis=0)
        variance = jnp.square(values).mean(axis=0) - jnp.square(mean_value)
        step = jnp.where(variance > 0, (values * (entries - mean)).mean(axis=0) / variance, step)
    return step, mean_value


def _nearest(values: Array) -> Array:
    return jnp.clip(jnp.round(values), 0, _LARGEST)


def _rms(x: Array, axis: int) -> Array:
    """The root mean square, and a tiny number in place of 0."""
    return jnp.sqrt(jnp.square(x).mean(axis=axis, keepdims=True) + 1e-30)
