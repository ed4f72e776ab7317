"""From a Hugging Face checkpoint to an NNX model."""

from itertools import groupby
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.checkpoints.blueprint import Blueprint, Source
from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.reading import WeightReader
from blockzoo.checkpoints.tensors import describe
from blockzoo.errors import BlockzooError
from blockzoo.models.decoder import LanguageModel
from blockzoo.options import DiffusionOptions, Dtype, Keywords


def load(model: Source, dtype: Any = None, **options: Any) -> LanguageModel:
    """Load a Hub id or a folder. Weights keep their stored type unless `dtype` is given.

    The CPU computes in float32, and other devices in the type of the weights. The options `contract`, `block_size`,
    `mask_token_id` and `context` override the settings of a diffusion checkpoint.
    """
    name = dtype_name(dtype)
    blueprint = open_checkpoint(model, Keywords(options, DiffusionOptions)[DiffusionOptions])
    return load_weights(WeightReader(blueprint), name)


def load_weights(reader: WeightReader, dtype: str | None) -> LanguageModel:
    model = reader.blueprint.build()
    for _, group in groupby(describe(model), key=lambda tensor: id(tensor.variable)):
        tensors = list(group)
        parts = [reader.read(tensor, dtype) for tensor in tensors]
        tensors[0].variable.set_value(jnp.asarray(parts[0] if tensors[0].expert is None else np.stack(parts)))
    model.compute_dtype = "float32" if on_cpu() else model.unembedding.dtype.name
    return model


def for_inference(model: LanguageModel | Source, blueprint: Blueprint) -> LanguageModel:
    """The model itself, or its checkpoint loaded in the type that this device computes in."""
    if isinstance(model, LanguageModel):
        return model
    return load_weights(WeightReader(blueprint), "float32" if on_cpu() else None)


def dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in get_args(Dtype):
        raise BlockzooError(f"The dtype {name!r} is not supported. Choose from: {', '.join(get_args(Dtype))}.")
    return name


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"
