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
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (unit * self.weight[...]).astype(x.dtype)
