"""Layers that are one weight matrix: linear layers and the embedding."""

import jax
from flax import nnx
from jax import Array

from blockzoo.layers.base import BackendLayer, parameter
from blockzoo.layers.bfloat16 import Bfloat16Param, as_stored
from blockzoo.sharding.mesh import HEADS
from blockzoo.sharding.specs import constrain


class Matrix(BackendLayer):
    weight: nnx.Param
    can_stay_bfloat16 = True  # while decoding, since the matmul kernel casts the weight as it reads it

    @property
    def matrix(self) -> Array:
        """The effective weight: `weight`, merged with its adapter if it has one."""
        return self.weight[...]


class Linear(Matrix):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        self.weight = parameter(outputs, inputs)
        self.bias = parameter(outputs, init="zeros") if bias else None

    def __call__(self, x: Array) -> Array:
        y = self.backend.matmul(x, as_stored(self.weight))
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class AbsorbedLinear(Linear):
    """A layer whose `matrix` is folded into attention when there is a cache. It then acts on cached slots too."""

    can_stay_bfloat16 = False


class Embedding(Matrix):
    def __init__(self, rows: int, size: int) -> None:
        self.weight = parameter(rows, size)

    def __call__(self, token_ids: Array) -> Array:
        table = constrain(as_stored(self.weight), HEADS)
        if isinstance(self.weight, Bfloat16Param):  # or XLA would cast the whole table before the decoding loop
            table, token_ids = jax.lax.optimization_barrier((table, token_ids))
        # Under jit an id cannot be checked. One outside the table gives NaN, not another token's row.
        return table.at[token_ids].get(mode="fill", wrap_negative_indices=False)
