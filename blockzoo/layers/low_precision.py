"""A weight that stays in bfloat16 or int8 while the model computes in a wider type."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.ops.quantized import Stored


class LowPrecisionParam(nnx.Param):
    """A weight that our kernels read as it is stored. Any other reader, such as a plug-in's layer, sees float32.

    So a family needs to declare nothing: it gets the fast path wherever it calls our layers, and is exact elsewhere.
    """

    dtype = jnp.dtype(jnp.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get_raw_value().shape

    def get_value(self, *, index: Any = ...) -> Array:
        return self.get_raw_value().astype(self.dtype)[index]

    def __getattr__(self, name: str) -> Any:
        is_of_array = not name.startswith("_") and hasattr(Array, name)  # NNX passes names such as `T` on to the array
        return getattr(self.get_value(), name) if is_of_array else super().__getattr__(name)


def as_stored(weight: nnx.Variable) -> Stored:
    return weight.get_raw_value() if isinstance(weight, LowPrecisionParam) else weight[...]
