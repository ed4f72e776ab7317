"""Normalisation layers."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.base import parameter


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        self.weight = parameter(size, init="ones")
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        return (unit_rms(x, self.epsilon) * self.weight[...]).astype(x.dtype)


def unit_rms(x: Array, epsilon: float) -> Array:
    """Scales x to a root mean square of 1 along the last axis, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
