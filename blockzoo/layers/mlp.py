"""Feed-forward layers."""

import jax
from flax import nnx
from jax import Array

from blockzoo.layers.linear import Linear


class GatedMLP(nnx.Module):
    def __init__(self, size: int, inner_size: int, *, bias: bool = False) -> None:
        self.gate_proj = Linear(size, inner_size, bias=bias)
        self.up_proj = Linear(size, inner_size, bias=bias)
        self.down_proj = Linear(inner_size, size, bias=bias)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(_gated(self.gate_proj(x), self.up_proj(x)))


@jax.checkpoint  # recomputing this in the backward pass is cheaper than storing its intermediate values
def _gated(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up
