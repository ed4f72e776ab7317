"""What the trainer needs of an objective. The methods stand roughly in the order in which it calls them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.diffusion import refuse_diffusion_options
from blockzoo.checkpoints.export.save import export
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.peft.export import AdapterExport
from blockzoo.data.batches.batch import Batch, weights_of
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.layers.moe import Routing
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.lora import add_lora
from blockzoo.objectives.predictions import token_scores
from blockzoo.objectives.training_data import PackedExamples, TrainingData, hold_out, is_stream, max_length, open_loader
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.keywords import Keywords, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import OptimizerOptions, RunOptions
from blockzoo.options.types import Scope

log = logging.getLogger(__name__)

OptimizerName = Literal["adamw", "muon"]


class Loss(NamedTuple):
    """A microbatch's loss. The trainer sums `total` and `metrics`, and divides them by the whole batch's `weight`."""

    total: Array
    per_slot: Array  # [rows, slots]: before the loss weights, and without a gradient; evaluation reads it
    metrics: dict[str, Array]  # further sums, which are logged under their names
    routing: dict[int, Routing]  # by layer, if the model's experts are to be balanced
    weight: Array | None = None  # only if the objective's `weight` is None


@dataclass(frozen=True, kw_only=True)
class Objective:
    """The base class trains the model itself, fully or with LoRA, on the cross-entropy of its scored tokens.

    A subclass is a frozen dataclass. A field with the name of an option is set by it, and only objectives with that
    field take the option.
    """

    name: ClassVar[str]  # the value of --objective
    product: ClassVar[str] = "model"  # what a run exports, for messages
    held_out_is_bound: ClassVar[bool] = False  # the held-out loss is an upper bound, and not the loss itself
    needs_mask_token: ClassVar[bool] = False
    imitates_base: ClassVar[bool] = False  # the run learns what the base would write, so --regenerate suits it
    extra_fields: ClassVar[tuple[str, ...]] = ()  # that the objective adds to its batches
    skips_empty_rows: ClassVar[bool] = False  # a step stops after the last microbatch that holds a token
    judged_by: ClassVar[Literal["loss", "reward"]] = "loss"  # the metric that shows whether a run has learned

    @classmethod
    def create(cls, metadata: CheckpointMetadata, given: dict[str, Any], options: Mapping[str, Any]) -> "Objective":
        """Builds the objective from those of its fields that the user has `given`. `options` are all of the run's."""
        return cls(**given)

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        """Whether this is how the checkpoint is trained and evaluated when no objective is named."""
        return False

    @classmethod
    def require_fixed_examples(cls) -> None:
        """Raises if the examples are not known before the run, so that `blockzoo data` cannot show them."""

    @property
    def updates(self) -> int:
        """How often the optimizer runs on each batch."""
        return 1

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        """The objective's values for shared options that default to None. Raises for options that it cannot use."""
        return {}

    def warn_before_training(self, metadata: CheckpointMetadata) -> None:
        """Says what the result will not be good for."""

    def writes_adapter(self, options: Keywords) -> bool:
        """Whether the run exports a PEFT adapter. Only then do --lora-targets and --no-merge apply."""
        return bool(options[RunOptions].lora_rank)

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        """The checkpoint as it is to be trained. By default it must be causal, and stays so."""
        self.require_causal(metadata)
        refuse_diffusion_options(given(options), "Add --objective block_diffusion, or leave it out.")
        if metadata.self_draft:
            log.info("--objective %s does not train the model's drafts, so the export will decode plainly.", self.name)
        return metadata.with_self_draft(None)

    def require_causal(self, metadata: CheckpointMetadata) -> None:
        if metadata.is_diffusion:
            raise BlockzooError(
                f"{metadata.source} is a block-diffusion model, which --objective {self.name} cannot train. "
                "Leave the flag out, or start from its causal base."
            )

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        return RowBuilder(scope=scope)

    def read_data(
        self, metadata: CheckpointMetadata, data: Data, options: Keywords, *, holds_out: bool
    ) -> tuple[TrainingData, ExampleStore | None]:
        """The source of the run's batches, and if it `holds_out` some of the data, those examples."""
        builder = self.row_builder(metadata, options[DataOptions].scope)
        held_out = None
        if holds_out:
            loader, held_out = hold_out(metadata, data, builder, options)
        else:
            loader = open_loader(metadata, data, builder, options, streams=is_stream(data, options[SourceOptions]))
        return PackedExamples(loader, needs_trained_output_rows=self.writes_adapter(options)), held_out

    def planned_shape(self, metadata: CheckpointMetadata, options: Keywords) -> tuple[int, int]:
        """The rows and slots of a batch of the longest examples. `plan` uses it in place of data."""
        builder = self.row_builder(metadata, options[DataOptions].scope)
        slots = max_length(metadata, options[DataOptions]) * builder.slots_per_token * builder.examples_per_row
        return options[BatchOptions].rows, options[BatchOptions].row_length or slots

    def for_held_out(self, metadata: CheckpointMetadata) -> "Objective":
        """The objective whose loss is taken on held-out data."""
        return self

    def reference_checkpoint(self, metadata: CheckpointMetadata) -> CheckpointMetadata | None:
        """A second, frozen model that its loss needs, such as a teacher."""
        return None

    def freezes_base(self, options: Keywords) -> bool:
        """Whether the checkpoint's own weights are only read. They then need no float32 copy."""
        return bool(options[RunOptions].lora_rank)

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        """Add to the newly loaded model what training needs, such as adapters."""
        if (run := options[RunOptions]).lora_rank:
            add_lora(
                model, run.lora_rank, alpha=run.lora_alpha, targets=run.lora_targets, seed=options[BatchOptions].seed
            )

    def start_from_data(self, model: LanguageModel, data: TrainingData) -> None:
        """Set the values of trained variables that depend on the data. A run that resumes has them already."""

    def trained_variables(self, options: Keywords) -> nnx.filterlib.Filter:
        """A filter for the variables that are trained. All others are frozen."""
        return Adapter if self.freezes_base(options) else nnx.Param

    def optimizer_for(self, variable: nnx.Variable) -> OptimizerName:
        return "adamw"

    def with_reference(self, reference: Model) -> "Objective":
        """Inside a step, a copy that holds the model of `reference_checkpoint`."""
        raise NotImplementedError

    def weighted(self, batch: Batch) -> Batch:
        """The whole batch, with any loss weights that depend on all of it. It is split into microbatches afterwards."""
        return batch

    def weight(self, batch: Batch) -> Array | None:
        """What the summed loss is divided by, or None if only `loss` can tell."""
        return jnp.sum(weights_of(batch))

    def loss(self, model: Model, batch: Batch) -> Loss:
        scores, routing = token_scores(model, batch)
        return Loss(scores.total, scores.per_slot, metrics={}, routing=routing)

    def export(self, model: LanguageModel, folder: Path, options: Keywords) -> None:
        """Write the result into the run's folder. Every process calls it."""
        run = options[RunOptions]
        adapter = None
        if run.lora_rank:
            with_routers = bool(options[OptimizerOptions].router_bias_rate)
            adapter = AdapterExport(model, rank=run.lora_rank, alpha=run.adapter_alpha, with_routers=with_routers)
        if not run.no_merge:  # before the adapter, so that merged weights are never the older of the two
            export(model, folder, run.dtype)
        if adapter:
            adapter.write(folder, alone=run.no_merge)
        if run.no_merge and run.dtype != "float32":
            log.info("--dtype is for merged weights. The adapter is in float32.")
        elif not run.no_merge and run.dtype == "float32":
            log.info("The export is in float32. For faster decoding, copy it with `blockzoo convert --dtype bfloat16`.")
