"""From a Hugging Face checkpoint to an NNX model."""

from typing import Any, get_args

import jax
import jax.numpy as jnp

from blockzoo.checkpoints.blueprint import Blueprint, Source
from blockzoo.checkpoints.reading import WeightReader
from blockzoo.checkpoints.tensors import describe
from blockzoo.errors import BlockzooError
from blockzoo.models.decoder import LanguageModel
from blockzoo.options import Dtype


def load(model: Source, dtype: Any = None) -> LanguageModel:
    """Load a Hub id or a folder. Weights keep their stored type unless `dtype` is given.

    The CPU computes in float32, and other devices in the type of the weights.
    """
    name = dtype_name(dtype)
    return load_weights(WeightReader(Blueprint.read(model)), name)


def load_weights(reader: WeightReader, dtype: str | None) -> LanguageModel:
    model = reader.blueprint.build()
    for tensor in describe(model):
        values = reader.read(tensor)
        tensor.variable.set_value(jnp.asarray(values.astype(dtype or values.dtype, copy=False)))
    model.compute_dtype = "float32" if _on_cpu() else model.unembedding.dtype.name
    return model


def for_inference(model: LanguageModel | Source, blueprint: Blueprint) -> LanguageModel:
    """The model itself, or its checkpoint loaded in the type that this device computes in."""
    if isinstance(model, LanguageModel):
        return model
    return load_weights(WeightReader(blueprint), "float32" if _on_cpu() else None)


def dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in get_args(Dtype):
        raise BlockzooError(f"The dtype {name!r} is not supported. Choose from: {', '.join(get_args(Dtype))}.")
    return name


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
