"""From a Hugging Face checkpoint to an NNX model."""

from collections.abc import Callable
from functools import cache
from itertools import groupby
from typing import Any, TypeVar, get_args

import numpy as np
from jax.sharding import Mesh

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors import Tensor, describe
from blockzoo.checkpoints.weight_reader import WeightReader
from blockzoo.errors import BlockzooError
from blockzoo.layers.bfloat16 import staying_narrow
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import on_cpu
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, MeshOptions
from blockzoo.options.types import Dtype
from blockzoo.sharding.mesh import make_mesh
from blockzoo.sharding.parameters import allocate

M = TypeVar("M", bound=Model)


def load(model: Source, dtype: Any = None, **options: Any) -> LanguageModel:
    """Load a Hub id or a folder. Weights keep their stored type unless `dtype` is given.

    The CPU computes in float32, and other devices in the type of the weights. The options `contract`, `block_size`,
    `mask_token_id` and `context` override the settings of a diffusion checkpoint, and `mesh` splits it over devices.
    """
    name, keywords = dtype_name(dtype), Keywords(options, DiffusionOptions, MeshOptions)
    mesh = make_mesh(keywords[MeshOptions].mesh, default_axis=None)
    return load_weights(WeightReader(open_checkpoint(model, keywords[DiffusionOptions])), name, mesh)


def load_weights(
    reader: WeightReader, dtype: str | None, mesh: Mesh | None = None, *, is_decoding: bool = False
) -> LanguageModel:
    """If `is_decoding`, matrices that the sampler can read in bfloat16 are left so, whatever `dtype`."""
    model = reader.metadata.build()
    narrow = staying_narrow(model, reader.bfloat16_names, mesh) if is_decoding else set()
    for path, group in groupby(describe(model), key=lambda tensor: tensor.path):
        tensors = list(group)
        variable = tensors[0].variable
        wanted = None if path in narrow else dtype
        variable.set_value(allocate(path, variable.shape, _slicer(reader, tensors, wanted), mesh))
    model.compute_dtype = "float32" if on_cpu() else model.unembedding.dtype.name
    return model


def _slicer(reader: WeightReader, tensors: list[Tensor], dtype: str | None) -> Callable[[tuple], np.ndarray]:
    """Gives parts of one variable. A host reads only the experts that its devices hold."""
    read = cache(lambda number: reader.read(tensors[number], dtype))
    if tensors[0].expert is None:
        return lambda index: read(0)[index]
    return lambda index: np.stack([read(number)[index[1:]] for number in range(len(tensors))[index[0]]])


def for_inference(
    model: M | Source,
    metadata: CheckpointMetadata,
    mesh: str | None,
    default_axis: str | None,
    *,
    is_decoding: bool = False,
) -> M | LanguageModel:
    """The model itself, or its checkpoint loaded in the types that this device needs for the job."""
    if isinstance(model, Model):
        if mesh:
            raise BlockzooError("A loaded model stays where it is. Pass the mesh to blockzoo.load instead.")
        return model
    devices = make_mesh(mesh, default_axis)
    dtype = "float32" if on_cpu() else None
    return load_weights(WeightReader(metadata), dtype, devices, is_decoding=is_decoding)


def dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in get_args(Dtype):
        raise BlockzooError(f"The dtype {name!r} is not supported. Choose from: {', '.join(get_args(Dtype))}.")
    return name
