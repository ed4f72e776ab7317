"""Write stock Hugging Face folders, from a model in memory or straight from another checkpoint."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from blockzoo.checkpoints import shards
from blockzoo.checkpoints.diffusion import resolve_diffusion
from blockzoo.checkpoints.load import dtype_name
from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata, Source
from blockzoo.checkpoints.model_card import model_card
from blockzoo.checkpoints.output_folder import CARD, check_destination, staged_export
from blockzoo.checkpoints.tensors import Tensor, describe
from blockzoo.checkpoints.weight_reader import WeightReader
from blockzoo.contracts.settings import CONFIG_KEY
from blockzoo.errors import BlockzooError
from blockzoo.layers.linear import Matrix
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import to_host
from blockzoo.options.keywords import given
from blockzoo.options.model import DiffusionOptions
from blockzoo.sharding.parameters import name_of

# These describe the source's code and storage, not the export's.
_DROPPED_KEYS = ("auto_map", "attn_implementation", "quantization_config")


def save(model: LanguageModel, output_dir: Source, dtype: Any = None) -> None:
    """Export to a new or empty folder, or over an earlier export. Weights keep their type unless `dtype` is given."""
    if not isinstance(model, LanguageModel):
        raise BlockzooError("save takes the model that blockzoo.load returned, and then the folder.")
    export(model, Path(output_dir).expanduser(), dtype_name(dtype))


def export(model: LanguageModel, folder: Path, dtype: str | None, shared: bool = False) -> None:
    modules: dict[str, Any] = {name_of(path): module for path, module in nnx.iter_modules(model)}

    @lru_cache(1)  # a variable's experts follow each other
    def whole(path: str) -> np.ndarray:
        owner, _, leaf = path.rpartition(".")
        # Adapters are merged here, a tensor at a time.
        is_matrix = leaf == "weight" and isinstance(modules[owner], Matrix)
        return to_host(modules[owner].matrix if is_matrix else getattr(modules[owner], leaf)[...])

    def values_of(tensor: Tensor, dtype: str | None) -> np.ndarray:
        values = whole(tensor.path)[... if tensor.expert is None else tensor.expert]
        return shards.cast(tensor.name, values, tensor.dtype_for(dtype))

    if jax.process_index() == 0:
        _write(model, values_of, folder, dtype, shared)
    else:  # only hands over its parts
        for tensor in describe(model):
            whole(tensor.path)


def convert(source: Source, folder: Path, dtype: str | None, options: DiffusionOptions) -> CheckpointMetadata:
    """Check a checkpoint and write it again, a tensor at a time. Any diffusion option makes it a diffusion one."""
    metadata = CheckpointMetadata.read(source)
    if metadata.is_diffusion or given(options):
        metadata = resolve_diffusion(metadata, options)
    check_apart(metadata, folder)
    check_destination(folder)
    reader = WeightReader(metadata)
    _write(reader.metadata.build(), reader.read, folder, dtype)
    return reader.metadata


def check_apart(metadata: CheckpointMetadata, folder: Path) -> None:
    if folder.resolve() == metadata.folder.resolve():
        raise BlockzooError(f"{folder} is the model itself, which would be overwritten. Choose another --output-dir.")


def _write(
    model: LanguageModel,
    values_of: Callable[[Tensor, str | None], np.ndarray],
    folder: Path,
    dtype: str | None,
    shared: bool = False,
) -> None:
    metadata = CheckpointMetadata.of(model)
    dtypes = set()

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for tensor in describe(model):
            values = values_of(tensor, dtype)
            if tensor.is_parameter:
                dtypes.add(values.dtype.name)
            yield tensor.name, values

    with staged_export(folder, shared=shared) as staging:
        shards.write_tensors(tensors(), staging)
        for name, content in metadata.files:
            (staging / name).write_bytes(content)
        (staging / CARD).write_text(model_card(metadata), encoding="utf-8")
        config = {key: value for key, value in metadata.json.items() if key not in _DROPPED_KEYS}
        config["architectures"] = [metadata.architecture.class_name]
        # transformers rounds every tensor to the recorded type, so a mixture is recorded as the one that holds all.
        config["torch_dtype"] = dtypes.pop() if len(dtypes) == 1 else "float32"
        if metadata.diffusion:
            config[CONFIG_KEY] = metadata.diffusion.to_record()
        (staging / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
