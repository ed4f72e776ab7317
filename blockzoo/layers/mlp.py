"""Feed-forward layers."""

from collections.abc import Callable
from functools import partial

import jax
from flax import nnx
from jax import Array

from blockzoo.layers.linear import Linear

Activation = Callable[[Array], Array]


class GatedMLP(nnx.Module):
    def __init__(self, size: int, inner_size: int, *, bias: bool = False, activation: Activation = jax.nn.silu) -> None:
        self.gate_activation = activation
        self.gate_proj = Linear(size, inner_size, bias=bias)
        self.up_proj = Linear(size, inner_size, bias=bias)
        self.down_proj = Linear(inner_size, size, bias=bias)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(gated(self.gate_activation, self.gate_proj(x), self.up_proj(x)))


# Recomputing this in the backward pass is cheaper than storing its intermediate values.
@partial(jax.checkpoint, static_argnums=0)
def gated(activation: Activation, gate: Array, up: Array) -> Array:
    return activation(gate) * up
