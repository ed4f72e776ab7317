"""Write Hugging Face folders, from a model in memory or straight from another checkpoint."""

import json
import logging
import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import jax
import numpy as np

from blockzoo.checkpoints.diffusion import resolve_diffusion
from blockzoo.checkpoints.export.card import model_card
from blockzoo.checkpoints.export.copied import CopiedParts
from blockzoo.checkpoints.export.formats import LAYOUTS, Layout, default_layout
from blockzoo.checkpoints.export.output_folder import (
    check_destination,
    check_replaceable,
    staged_export,
    write_files,
)
from blockzoo.checkpoints.hf_config import UNEXPORTED_KEYS
from blockzoo.checkpoints.load import dtype_name
from blockzoo.checkpoints.metadata import CONFIG, HEAD_FOLDER, CheckpointMetadata, Source, kind_of
from blockzoo.checkpoints.peft.files import SUBFOLDER
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors import finite, shards
from blockzoo.checkpoints.tensors.description import Tensor, describe, merged_array, modules_by_path
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.contracts.settings import CONFIG_KEY, SELF_DRAFT_KEY
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path, sha256_of_parts
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.keywords import given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.types import ExportFormat
from blockzoo.sharding.parameters import named_variables

log = logging.getLogger(__name__)


def save(model: LanguageModel, output_dir: Source, dtype: Any = None, *, overwrite: bool = False) -> None:
    """Export to a new or empty folder. Weights keep their type unless `dtype` is given.

    An untouched export of the same weights is replaced, and with `overwrite` any other export too.
    """
    if not isinstance(model, LanguageModel):
        raise BlockzooError(
            f"save takes the model that blockzoo.load returned, and then the folder. It got {kind_of(model)}."
        )
    folder = output_path(output_dir, "output_dir")
    dtype = dtype_name(dtype)
    check_destination(folder)
    weights = (model.backend.to_host(variable[...]).tobytes() for variable in named_variables(model).values())
    fingerprint = _fingerprint(CheckpointMetadata.of(model), weights)
    if not overwrite:
        check_replaceable(folder, fingerprint, "pass overwrite=True")
    export(model, folder, dtype, fingerprint)


def _fingerprint(metadata: CheckpointMetadata, weights: Iterable[bytes]) -> str:
    """A hash of all that makes a model the same one. Its diffusion settings and the export's type may differ."""
    config = {key: value for key, value in metadata.json.items() if key != "vocab_size"}  # a mask token may add a row
    files = dict(metadata.files).values()
    untrained = [metadata.untrained.digest.encode()] if metadata.untrained else []
    return sha256_of_parts(chain([json.dumps(config, sort_keys=True).encode()], files, weights, untrained))


def export(model: LanguageModel, folder: Path, dtype: str | None, fingerprint: str | None = None) -> None:
    """Write a model that is in memory, with its adapters merged. Every process must call it."""
    modules = modules_by_path(model)

    @lru_cache(1)  # the experts of one variable are asked for one after another
    def on_host(path: str) -> np.ndarray:
        array = merged_array(modules, path)
        return finite.for_export(path, model.backend.to_host(array))  # here, so that all processes refuse alike

    def values_of(tensor: Tensor) -> np.ndarray:
        values = tensor.part_of(on_host(tensor.path))
        return finite.cast(tensor.name, values, tensor.dtype_for(dtype))

    metadata = CheckpointMetadata.of(model)
    plan = _Plan(model, lambda tensor: tensor.dtype_for(dtype) or tensor.variable.dtype)
    if jax.process_index() == 0:
        _write(metadata, plan, values_of, folder, default_layout(metadata), fingerprint)
    else:  # the other processes only send their parts, in the order in which the first one writes them
        for name in chain.from_iterable(plan.files.values()):
            if name in plan.tensors:
                on_host(plan.tensors[name].path)


def convert(
    source: Source,
    folder: Path,
    dtype: str | None,
    options: DiffusionOptions,
    revision: str | None = None,
    export_format: ExportFormat = "hf",
    *,
    overwrite: bool = False,
    long_context: bool = False,
) -> CheckpointMetadata:
    """Check a checkpoint and write it again, a tensor at a time. Any diffusion option makes it a diffusion one."""
    metadata = CheckpointMetadata.read(source, revision)
    if long_context:
        metadata = metadata.with_long_context()
    if metadata.is_diffusion or given(options):
        metadata = resolve_diffusion(metadata, options)
    layout = LAYOUTS[export_format](metadata)
    check_apart(metadata, folder)
    check_destination(folder)
    reader = WeightReader(metadata)
    plan = _Plan(reader.metadata.build(), lambda tensor: tensor.dtype_for(dtype) or reader.natural_dtype(tensor.name))
    fingerprint = _fingerprint(reader.metadata, reader.contents())
    if not overwrite:
        check_replaceable(folder, fingerprint, "add --overwrite")
    _write(reader.metadata, plan, partial(reader.read, dtype=dtype), folder, layout, fingerprint)
    if (head := metadata.folder / HEAD_FOLDER / CONFIG).is_file() and not metadata.is_diffusion:
        log.info("The model's head is not copied. Copy its files from %s to %s.", head.parent, folder / HEAD_FOLDER)
    return reader.metadata


def check_apart(metadata: CheckpointMetadata, folder: Path) -> None:
    if folder.resolve() == metadata.folder.resolve():
        raise BlockzooError(f"{folder} is the model itself, which would be overwritten. Choose another --output-dir.")
    read = {metadata.root.folder.resolve(), *(adapter.folder.resolve() for adapter, _ in metadata.adapters)}
    if read & {folder.resolve(), (folder / SUBFOLDER).resolve()}:
        raise BlockzooError(f"{folder} holds a part of {metadata.source}. Choose another --output-dir.")


class _Plan:
    """The names of the tensors in each file. Their sizes follow from shapes and types, so none has to be read yet."""

    def __init__(self, model: LanguageModel, dtype_of: Callable[[Tensor], Any]) -> None:
        self.copied = CopiedParts(CheckpointMetadata.of(model))
        self.tensors = {self.copied.name_of(tensor.name): tensor for tensor in describe(model)}
        sizes = {name: math.prod(x.shape) * np.dtype(dtype_of(x)).itemsize for name, x in self.tensors.items()}
        self.files = shards.plan_shards(sizes | self.copied.sizes)


def _write(
    metadata: CheckpointMetadata,
    plan: _Plan,
    values_of: Callable[[Tensor], np.ndarray],
    folder: Path,
    layout: Layout,
    fingerprint: str | None,
) -> None:
    dtypes = set()

    def read(name: str) -> np.ndarray:
        if name not in plan.tensors:
            return plan.copied.read(name)
        values = values_of(plan.tensors[name])
        if not plan.tensors[name].stays_float32:
            dtypes.add(values.dtype.name)
        return values

    with staged_export(folder, fingerprint=fingerprint) as staging:
        shards.write_shards(plan.files, read, staging)
        files = metadata.exported_files(has_own_type="model_type" in layout.config)
        card = model_card(metadata, layout.card, plan.copied.note)
        write_files(staging, {**files, **plan.copied.files, **layout.code, CARD: card})
        # transformers rounds every tensor to the recorded type, so a mixture is recorded as the one that holds all.
        config = _config(metadata, dtypes.pop() if len(dtypes) == 1 else "float32")
        config = {layout.renamed.get(key, key): x for key, x in config.items() if key not in UNEXPORTED_KEYS}
        (staging / CONFIG).write_text(json.dumps(config | layout.config, indent=2, sort_keys=True) + "\n")
    if plan.copied.note:
        log.info(plan.copied.note)


def _config(metadata: CheckpointMetadata, dtype: str) -> dict[str, Any]:
    config = metadata.json
    if metadata.diffusion:
        config[CONFIG_KEY] = metadata.diffusion.to_record()
    if metadata.self_draft:
        config[SELF_DRAFT_KEY] = metadata.self_draft.to_record()
    return metadata.wrapper.around(config, dtype) if metadata.wrapper else config | {"torch_dtype": dtype}
