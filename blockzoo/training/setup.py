"""The model that a run starts from."""

import hashlib

import jax

from blockzoo.adapters.draft_head import add_draft_head
from blockzoo.adapters.lora import add_adapters
from blockzoo.checkpoints.diffusion import initialise_mask_token
from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.weight_reader import WeightReader
from blockzoo.errors import BlockzooError
from blockzoo.models.initialisation import initialise
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import on_cpu
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import MeshOptions
from blockzoo.options.training import ExecutionOptions, RunOptions
from blockzoo.sharding.mesh import make_mesh
from blockzoo.sharding.parameters import place

_KERNEL_NEEDS = {"splash": "tpu", "cudnn": "gpu"}


class ModelSetup:
    """Opening it checks the weights and the devices. `model` is the slow part."""

    def __init__(self, metadata: CheckpointMetadata, options: Keywords) -> None:
        self._blueprint, self._options = metadata, options
        _check_kernel(options[ExecutionOptions])
        self._mesh = make_mesh(options[MeshOptions].mesh, default_axis="fsdp")
        self._reader = None if options[RunOptions].from_scratch else WeightReader(metadata)
        self.digest = (
            self._reader.digest() if self._reader else hashlib.sha256(metadata.config_text.encode()).hexdigest()
        )

    def model(self) -> LanguageModel:
        if self._reader is None:
            model = initialise(self._blueprint.build(), self._options[BatchOptions].seed, self._mesh)
        else:
            # Trained weights are float32 masters. Frozen ones may stay narrow, where the device computes in that type.
            is_narrow = self._options[RunOptions].lora_rank and not on_cpu()
            model = load_weights(self._reader, None if is_narrow else "float32", self._mesh)
        place(prepare(model, self._options), self._mesh)
        return model


def prepare(model: LanguageModel, options: Keywords) -> LanguageModel:
    run, execution = options[RunOptions], options[ExecutionOptions]
    initialise_mask_token(model)
    if run.draft_slots:
        add_draft_head(model, slots=run.draft_slots, seed=options[BatchOptions].seed, **run.adapters)
    elif run.lora_rank:
        add_adapters(model, seed=options[BatchOptions].seed, **run.adapters)
    model.compute_dtype = execution.compute_dtype or ("float32" if on_cpu() else "bfloat16")
    model.remat, model.kernel = execution.remat, execution.attention
    return model


def _check_kernel(execution: ExecutionOptions) -> None:
    if (needed := _KERNEL_NEEDS.get(execution.attention, jax.default_backend())) != jax.default_backend():
        raise BlockzooError(f"--attention {execution.attention} needs a {needed.upper()}. Leave the flag out.")
    if execution.attention == "cudnn" and execution.compute_dtype == "float32":
        raise BlockzooError("--attention cudnn cannot compute in float32. Leave one of the two flags out.")
