"""The model that a run starts from: a checkpoint's weights, or random ones for pre-training."""

import hashlib
import json
import math
from functools import cached_property

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from blockzoo.checkpoints.export.copied import CopiedParts
from blockzoo.checkpoints.hf_config import as_digested
from blockzoo.checkpoints.load import load_weights, with_unrounded_weights
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.errors import BlockzooError
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import choose_backend
from blockzoo.options.data import BatchOptions
from blockzoo.options.model import MeshOptions
from blockzoo.options.training import ExecutionOptions, RunOptions
from blockzoo.sharding.mesh import make_mesh
from blockzoo.sharding.parameters import Placement, named_variables
from blockzoo.training.config import Task


class ModelSetup:
    """Checks the devices and the weights' names and shapes at once, and leaves the slow loading to `model`."""

    def __init__(self, task: Task, *, only_exports: bool = False) -> None:
        self._task = task
        options = task.options
        self._mesh = make_mesh(options[MeshOptions].mesh, default_axis="fsdp")
        self._backend = choose_backend().for_training(options[ExecutionOptions], self._mesh)
        self._backend.check_attention_kernel(options[ExecutionOptions].attention)
        reference = None if only_exports else task.objective.reference_checkpoint(task.metadata)
        self._reader = None if options[RunOptions].from_scratch else WeightReader(task.metadata)
        if self._reader and task.objective.writes_adapter(options):
            self._reader.note_lineage()
        if self._reader and not (task.objective.imitates_base or options[RunOptions].no_merge):
            CopiedParts(self._reader.metadata)  # refuses now what would stop the export
        self._reference_reader = WeightReader(reference) if reference else None
        self._reference_format = task.quantize_of(reference)

    @cached_property
    def digest(self) -> str:
        """A fingerprint, which shows whether a resumed run starts from the same model."""
        if self._reader:
            return self._reader.digest()
        return hashlib.sha256(json.dumps(as_digested(self._task.metadata.json)).encode()).hexdigest()

    @cached_property
    def reference_digest(self) -> str | None:
        return self._reference_reader.digest() if self._reference_reader else None

    def reference(self) -> LanguageModel | None:
        """The objective's frozen model, such as a teacher."""
        if self._reference_reader is None:
            return None
        dtype = "float32" if self._backend.widens_weights else None
        return load_weights(self._reference_reader, dtype, self._mesh, self._backend, quantize=self._reference_format)

    def model(self) -> LanguageModel:
        metadata, objective, options = self._task
        if self._reader is None:
            model = initialise(metadata.build(self._backend), options[BatchOptions].seed, self._mesh)
        else:
            # Trained weights are float32. Frozen ones may stay as they are stored, if the device computes in that type.
            keeps_type = objective.freezes_base(options) and not self._backend.widens_weights
            dtype = None if keeps_type else "float32"
            model = load_weights(self._reader, dtype, self._mesh, self._backend, quantize=self._task.quantize)
        objective.prepare_model(model, options)
        Placement(self._mesh, model.config.sharding_rules).move(model)
        return model

    def for_export(self, model: LanguageModel) -> LanguageModel:
        """Adapters are merged into the checkpoint's own weights, so that an export keeps no error of --quantize."""
        return with_unrounded_weights(model, self._reader) if self._reader and self._task.quantize else model


def initialise(model: LanguageModel, seed: int, mesh: Mesh | None = None) -> LanguageModel:
    """Draws random weights as `transformers` does. That happens on the host, so they are the same on any mesh."""
    _check_memory(model)
    rng = np.random.default_rng(seed)
    config = model.config
    placement = Placement(mesh, config.sharding_rules)
    for name, variable in named_variables(model).items():
        if callable(variable.init):
            values = variable.init(rng, variable.shape).astype(np.float32)
        elif variable.init == "normal":
            values = rng.standard_normal(variable.shape, np.float32) * np.float32(config.initializer_range)
        else:
            values = np.full(variable.shape, variable.init == "ones", np.float32)
        if variable is model.model.embed_tokens.weight and config.pad_token_id is not None:
            values[config.pad_token_id :][:1] = 0
        variable.set_value(placement.allocate(name, values.shape, values.__getitem__))
    return model


def _check_memory(model: LanguageModel) -> None:
    """Refuses sizes that no file vouches for. The host holds one tensor, or its share of all if it is the device."""
    sizes = [4 * math.prod(variable.shape) for variable in named_variables(model).values()]
    needed = max(*sizes, sum(sizes) // jax.process_count() if model.backend.uses_host_memory else 0)
    if needed > (memory := psutil.virtual_memory().total):
        raise BlockzooError(
            f"Random weights for this config.json need {needed / 1e9:,.1f} GB, and the limit is this machine's "
            f"{memory / 1e9:,.1f} GB of memory. Lower its sizes; `blockzoo plan` shows what a run takes."
        )
