"""What the shared layers have in common: they describe their tensors, and they know their backend.

Attributes and weight shapes are Hugging Face's, so a parameter's path is its tensor's name in a checkpoint.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from blockzoo.ops.backend import PORTABLE, Backend


def parameter(
    *shape: int, init: Literal["normal", "ones", "zeros"] = "normal", stacked: bool = False, transposed: bool = False
) -> nnx.Param:
    """Describe a tensor without allocating it. Loading a checkpoint, or drawing random weights, does that.

    `init` is for pre-training. If `stacked`, files hold a tensor for each first index, as they do for experts.
    If `transposed`, files hold it with the last two axes swapped.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), init=init, stacked=stacked, transposed=transposed)


class BackendLayer(nnx.Module):
    """A layer that calls a kernel. The model that it is built into hands it the model's backend."""

    backend: Backend = PORTABLE
