"""What the shared layers have in common: how they describe and hold their weights, and that they know their backend.

Attributes and weight shapes are Hugging Face's, so a parameter's path is its tensor's name in a checkpoint.
"""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.ops.backend import PORTABLE, Backend
from blockzoo.ops.quantized import Stored

Init = Literal["normal", "ones", "zeros"] | Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


def parameter(*shape: int, init: Init = "normal", stacked: bool = False, transposed: bool = False) -> nnx.Param:
    """Describe a tensor without allocating it. Loading a checkpoint, or drawing random weights, does that.

    `init` is for pre-training. If `stacked`, files hold a tensor for each first index, as they do for experts.
    If `transposed`, files hold it with the last two axes swapped.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), init=init, stacked=stacked, transposed=transposed)


class BackendLayer(nnx.Module):
    """A layer that calls a kernel. The model that it is built into hands it the model's backend."""

    backend: Backend = PORTABLE


class LowPrecisionParam(nnx.Param):
    """A bfloat16 or quantized weight that our kernels read as it is. Other readers, such as a plug-in, see float32.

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
