"""Matrix products by the native kernels, with their gradients, for training and evaluation on one CPU device."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.ops.cpu.native import NativeKernels
from blockzoo.ops.matmul import Axes, cpu_matmul, plain_dot
from blockzoo.ops.quantized import OneOf, Weight, WeightFormat


@dataclass(frozen=True)
class NativeDot:
    """As `plain_dot`. XLA's own speed falls to a half or less for some shapes and axes."""

    kernels: NativeKernels

    def __call__(self, left: Array, right: Array, axes: Axes) -> Array:
        if not all(x.size and x.dtype == jnp.float32 for x in (left, right)):
            return plain_dot(left, right, axes)
        if right.ndim > 2:
            return self(left, right.reshape(-1, right.shape[-1]), (axes[0], 1)).reshape(-1, *right.shape[:-1])
        return _dot(self.kernels, axes, left, right)


@dataclass(frozen=True)
class NativeMatmul:
    """A quantized weight is frozen, and is multiplied just as in decoding."""

    kernels: NativeKernels

    def __call__(self, x: Array, weight: Weight) -> Array:
        if x.dtype != jnp.float32 or not x.size:
            return cpu_matmul(x, weight)
        flat = x.reshape(-1, x.shape[-1])
        if isinstance(weight.stack if isinstance(weight, OneOf) else weight, WeightFormat):
            y = _by_frozen(self.kernels, flat, weight)
        else:
            y = _dot(self.kernels, (1, 1), flat, weight.astype(x.dtype))
        return y.reshape(*x.shape[:-1], y.shape[-1])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _dot(kernels: NativeKernels, axes: Axes, left: Array, right: Array) -> Array:
    shape = left.shape[1 - axes[0]], right.shape[1 - axes[1]]
    return kernels.call("gemm", [shape], left, right, left_axis=np.int32(axes[0]), right_axis=np.int32(axes[1]))[0]


def _dot_gradients(kernels: NativeKernels, axes: Axes, saved: tuple[Array, Array], by_result: Array) -> tuple:
    def by_operand(side: int) -> Array:
        """The cotangent times the other operand, in the order that gives this operand's own layout."""
        other = saved[1 - side]
        own_axis = 1 - side
        other_axis = 1 - axes[1 - side]
        if axes[side]:
            return _dot(kernels, (own_axis, other_axis), by_result, other)
        return _dot(kernels, (other_axis, own_axis), other, by_result)

    return by_operand(0), by_operand(1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _by_frozen(kernels: NativeKernels, x: Array, weight: Weight) -> Array:
    return kernels.matmul(x, weight)


def _frozen_gradients(kernels: NativeKernels, weight: Weight, by_y: Array) -> tuple:
    """Only here is the weight widened, so no wide copy waits for the backward pass."""
    by_y, weight = jax.lax.optimization_barrier((by_y, weight))
    return _dot(kernels, (1, 0), by_y, weight.astype(by_y.dtype)), None


_dot.defvjp(lambda kernels, axes, *operands: (_dot(kernels, axes, *operands), operands), _dot_gradients)
_by_frozen.defvjp(lambda kernels, x, weight: (_by_frozen(kernels, x, weight), weight), _frozen_gradients)
