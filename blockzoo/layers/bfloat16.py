"""A weight that stays in bfloat16 while the model decodes in float32."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array


class Bfloat16Param(nnx.Param):
    """Our kernels read the stored array. Any other reader, such as a plug-in's own layer, sees a float32 weight.

    So a family needs to declare nothing: it gets the fast path wherever it calls our layers, and is exact elsewhere.
    """

    def get_value(self, **index: Any) -> Array:
        return super().get_value(**index).astype(jnp.float32)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)  # NNX passes names such as `T` and `dtype` on to the stored array
        is_of_array = not name.startswith("_") and hasattr(self.get_raw_value(), name)
        return getattr(self.get_value(), name) if is_of_array else found


def as_stored(weight: nnx.Param) -> Array:
    return weight.get_raw_value() if isinstance(weight, Bfloat16Param) else weight[...]
