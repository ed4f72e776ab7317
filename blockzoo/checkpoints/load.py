"""From a Hugging Face checkpoint to an NNX model."""

from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any, TypeVar, get_args

import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors.description import EMBEDDING, OUTPUT_MATRIX, Tensor, describe
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.errors import BlockzooError
from blockzoo.layers.base import LowPrecisionParam
from blockzoo.models.base import Model
from blockzoo.models.decoding_weights import quantized, read_by_kernels, staying_in_bfloat16, use_quantized_kernels
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import Backend, choose_backend
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, MeshOptions
from blockzoo.options.types import Dtype, Quantization
from blockzoo.sharding.mesh import make_mesh, mesh_of
from blockzoo.sharding.parameters import Placement

M = TypeVar("M", bound=Model)


def load(
    model: Source, dtype: Any = None, *, revision: str | None = None, long_context: bool = False, **options: Any
) -> LanguageModel:
    """Load a Hub id or a folder. Weights keep their stored type unless `dtype` is given.

    The CPU computes in float32, and other devices in the type of the weights. The options `contract`, `block_size`,
    `mask_token_id` and `context` override the settings of a diffusion checkpoint, and `mesh` splits it over devices.
    `revision` is a branch, a tag or a commit of a Hub model. A PEFT adapter is merged into its base, on the CPU in
    float32. With `long_context`, a model with LongRoPE takes its whole context.
    """
    name = dtype_name(dtype)
    keywords = Keywords(options, DiffusionOptions, MeshOptions)
    mesh = make_mesh(keywords[MeshOptions].mesh, default_axis=None)
    metadata = open_checkpoint(model, keywords[DiffusionOptions], revision)
    return load_weights(WeightReader(metadata.with_long_context() if long_context else metadata), name, mesh)


def load_weights(
    reader: WeightReader,
    dtype: str | None,
    mesh: Mesh | None = None,
    backend: Backend | None = None,
    *,
    only_decodes: bool = False,
    quantize: Quantization | None = None,
) -> LanguageModel:
    """Build the model and fill its tensors. By default it gets this device's backend for inference.

    If it `only_decodes`, the matrices that decoding can read in bfloat16 are left so, whatever `dtype` says.
    With `quantize`, each matrix is rounded as soon as it is read, so the wide model is never in memory.
    """
    config = reader.metadata.config
    output_dtype = dtype or reader.stored_dtype(
        config.tensor_name(EMBEDDING if config.tie_word_embeddings else OUTPUT_MATRIX)
    )
    model = reader.metadata.build(backend or choose_backend().for_weights_in(output_dtype))
    placement = Placement(mesh, config.sharding_rules)
    rounded = read_by_kernels(model) if quantize else {}
    groups = _tensors_by_path(model)
    bfloat16_names = reader.bfloat16_names
    in_bfloat16 = {path for path, tensors in groups.items() if all(x.name in bfloat16_names for x in tensors)}
    as_stored = rounded or (staying_in_bfloat16(model, in_bfloat16, mesh) if only_decodes else {})
    for path, tensors in groups.items():
        asked = None if path in as_stored else dtype
        if not asked and any(reader.is_merged(tensor.name) for tensor in tensors):
            # A device that computes in the stored type would round it anyway, and has less memory to spare.
            asked = "float32" if choose_backend().widens_weights else reader.stored_dtype(tensors[0].name)
        variable = tensors[0].variable
        part = _slicer(reader, tensors, asked)
        weight = placement.allocate(path, variable.shape, part, is_read_only=only_decodes or path in rounded)
        if quantize and path in rounded:
            rounded[path].store_rounded(weight, quantize, model.backend, mesh)
        else:
            variable.set_value(weight)
    if quantize:
        use_quantized_kernels(model, mesh)
    return model


class _UnroundedParam(LowPrecisionParam):
    """A quantized weight whose value is read from its checkpoint each time, so the wide model is never in memory."""

    def get_value(self, *, index: Any = ...) -> Array:
        return self.read()[index]


def with_unrounded_weights(model: LanguageModel, reader: WeightReader) -> LanguageModel:
    """A copy to export, in which the quantized weights have their values from before rounding."""
    placement = Placement(mesh_of(model), model.config.sharding_rules)
    model = nnx.clone(model)
    groups = _tensors_by_path(model)

    def read(path: str) -> Array:
        return placement.allocate(path, groups[path][0].variable.shape, _slicer(reader, groups[path], "float32"))

    for path, ref in read_by_kernels(model).items():
        if isinstance(ref.variable, LowPrecisionParam):
            metadata: dict[str, Any] = ref.variable.get_metadata() | {"read": partial(read, path)}
            ref.replace_by(_UnroundedParam(ref.variable.get_raw_value(), **metadata))
    return model


def _tensors_by_path(model: LanguageModel) -> dict[str, list[Tensor]]:
    return {path: list(tensors) for path, tensors in groupby(describe(model), key=lambda tensor: tensor.path)}


def _slicer(reader: WeightReader, tensors: list[Tensor], dtype: str | None) -> Callable[[tuple], np.ndarray]:
    """A function from an index to that slice of one variable. A host reads only the experts that its devices hold."""
    read = cache(lambda number: tensors[number].from_file(reader.read(tensors[number], dtype)))
    if tensors[0].expert is None:
        return lambda index: read(0)[index]
    return lambda index: np.stack([read(number)[index[1:]] for number in range(len(tensors))[index[0]]])


def for_inference(
    model: M | Source,
    metadata: CheckpointMetadata,
    mesh: str | None,
    default_axis: str | None,
    *,
    only_decodes: bool = False,
    quantize: Quantization | None = None,
) -> M | LanguageModel:
    """A loaded model as it is, or else its checkpoint, loaded in the type that this device computes in."""
    if isinstance(model, Model):
        if mesh:
            raise BlockzooError("A loaded model stays where it is. Pass the mesh to blockzoo.load instead.")
        return quantized(model, quantize) if quantize else model
    devices = make_mesh(mesh, default_axis)
    dtype = "float32" if choose_backend().widens_weights else None
    return load_weights(WeightReader(metadata), dtype, devices, only_decodes=only_decodes, quantize=quantize)


def dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    if name not in get_args(Dtype):
        raise BlockzooError(f"The dtype {name!r} is not supported. Choose from: {', '.join(get_args(Dtype))}.")
    return name
