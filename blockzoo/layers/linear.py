"""Layers that are one weight matrix: linear layers and the embedding."""

from functools import cache
from typing import TypeVar, cast

import jax
from flax import nnx
from jax import Array

from blockzoo.layers.base import BackendLayer, LowPrecisionParam, as_stored, parameter
from blockzoo.ops.quantized import format_of


class Matrix(BackendLayer):
    weight: nnx.Param
    narrow_weights: tuple[str, ...] = ("weight",)  # may be bfloat16 or quantized: the matmul kernel reads those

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
    """A layer whose `matrix` is folded into attention when there is a KV cache, and so acts on cached slots too."""

    narrow_weights = ()


class Embedding(Matrix):
    """The token embedding. A family's subclass acts on what `super().__call__` returns."""

    def __init__(self, rows: int, size: int) -> None:
        self.weight = parameter(rows, size)

    def __call__(self, token_ids: Array) -> Array:
        table = as_stored(self.weight)
        if isinstance(self.weight, LowPrecisionParam):  # or XLA would cast the whole table before the decoding loop
            table, token_ids = jax.lax.optimization_barrier((table, token_ids))
        return format_of(table).rows(token_ids)


E = TypeVar("E", bound=Embedding)


def extend(embedding: Embedding, kind: type[E]) -> E:
    """Makes the embedding a `kind` too, in place. `kind` looks the rows up, and a family's subclass acts on them."""
    object.__setattr__(embedding, "__class__", _below(type(embedding), kind))
    return cast(E, embedding)


@cache  # `jit` compares classes
def _below(own: type, kind: type) -> type:
    return kind if own is Embedding else type(own.__name__, (own, kind), {})
