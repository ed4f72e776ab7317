"""Small layers. Attributes and weight shapes are Hugging Face's, so a parameter's path is its tensor's name.

A new layer only describes its tensors. Loading a checkpoint, or drawing them at random, allocates them.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.ops.matmul import project, reading_bfloat16
from blockzoo.sharding.mesh import HEADS
from blockzoo.sharding.specs import constrain


def parameter(*shape: int, init: Literal["normal", "ones", "zeros"] = "normal", stacked: bool = False) -> nnx.Param:
    """Describe a tensor. `init` is for pre-training. If `stacked`, files hold a tensor for each first index."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), init=init, stacked=stacked)


class Matrix(nnx.Module):
    weight: nnx.Param

    @property
    def matrix(self) -> Array:
        """The weight in effect. With an adapter, that is more than `weight`."""
        return self.weight[...]


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs, init="zeros") if bias else None

    def __call__(self, x: Array) -> Array:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class AbsorbedLinear(Linear):
    """With a cache, attention folds its `matrix` in. It then acts on all stored slots, and not only on the new ones."""


class Embedding(Matrix):
    def __init__(self, rows: int, size: int) -> None:
        self.weight = parameter(rows, size)

    def __call__(self, token_ids: Array) -> Array:
        table = constrain(self.weight[...], HEADS)
        if reading_bfloat16.value:  # or XLA would widen the whole table ahead of the decoding loop
            table, token_ids = jax.lax.optimization_barrier((table, token_ids))
        # Under jit an id cannot be checked. One outside the table gives NaN, not another token's row.
        return table.at[token_ids].get(mode="fill", wrap_negative_indices=False)
