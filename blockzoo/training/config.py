"""Everything about a run that is settled before the weights load: the model, the data and each default."""

import logging
import math
from collections.abc import Mapping, Sized
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from blockzoo.checkpoints.diffusion import refuse_diffusion_options, resolve_diffusion
from blockzoo.checkpoints.draft_head import require_causal
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.data.loader import Loader, enough_for
from blockzoo.data.readers import Data, is_named
from blockzoo.data.store import ExampleStore
from blockzoo.errors import BlockzooError
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.keywords import Keywords, flatten, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions, OptimizerOptions, RunOptions
from blockzoo.training import batching

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunConfig:
    options: Keywords  # with every default filled in
    sources: dict[str, Any]  # the model and the data, as a config file names them
    loader: Loader
    held_out: ExampleStore | None
    steps: int

    @property
    def config(self) -> dict[str, Any]:
        """Passed to `train`, this repeats the run."""
        return self.sources | flatten(*(self.options[group] for group in TRAINING_GROUPS))


def checkpoint_to_train(source: Source, keywords: Keywords) -> CheckpointMetadata:
    run, options = keywords[RunOptions], keywords[DiffusionOptions]
    metadata, objective = CheckpointMetadata.read(source), run.objective
    if run.tokenizer:
        metadata = metadata.with_tokenizer(run.tokenizer)
    if objective == "block_draft":
        require_causal(metadata)
        refuse_diffusion_options(given(options), "Leave it out. The canvas of a draft head is set by --draft-slots.")
    if metadata.is_diffusion and objective == "causal_lm":
        raise BlockzooError(
            f"{metadata.source} is a block-diffusion model, which --objective causal_lm cannot train. "
            "Leave the flag out, or start from its causal base."
        )
    if metadata.is_diffusion or objective == "block_diffusion":
        return resolve_diffusion(metadata, options)
    refuse_diffusion_options(given(options), batching.NEEDS_OBJECTIVE)
    return metadata


def resolve_run(
    metadata: CheckpointMetadata, data: Data, eval_data: Data | None, options: Keywords, earlier: Mapping[str, Any]
) -> RunConfig:
    """`earlier` is the record of the run that is being resumed, if any."""
    run = options[RunOptions]
    loader, held_out = _read_data(metadata, data, eval_data, options, earlier.get("row_length"))
    if run.max_steps and run.epochs:
        log.warning("--max-steps is given, so --epochs is ignored.")
    epochs = None if run.max_steps else run.epochs or 1.0
    steps = run.max_steps or loader.steps(run.epochs or 1.0)

    resolved = {
        "objective": run.objective or ("block_diffusion" if metadata.diffusion else "causal_lm"),
        "batch_size": loader.batch_size,
        "epochs": epochs,
        "max_length": batching.max_length(metadata, options[DataOptions]),
    }
    resolved |= optimizer_settings(metadata, options, steps, earlier.get("config", {}))
    if settings := metadata.diffusion:
        resolved |= {"contract": settings.contract, "block_size": settings.block_size, "context": settings.context}
        resolved |= {"loss_weighting": loader.store.builder.weighting, "min_noise": loader.store.builder.min_noise}
        # The mask token is left as asked: to name the one that was picked would keep its row from being initialised.
    sources = {"model": _named(metadata.source), "data": _named(data), "eval_data": _named(eval_data)}
    return RunConfig(options.replace(**resolved), sources, loader, held_out, steps)


def optimizer_settings(
    metadata: CheckpointMetadata, options: Keywords, steps: int, earlier: Mapping[str, Any]
) -> dict[str, Any]:
    run = options[RunOptions]
    return {
        "learning_rate": 6e-4 if run.from_scratch else 2e-4 if run.lora_rank else 5e-5,
        "warmup_steps": earlier.get("warmup_steps", min(math.ceil(steps / 10), 100)),  # kept when a run is extended
        "balance_loss_weight": metadata.config.balance_loss_weight,
        "router_bias_rate": 0.0 if run.lora_rank else 0.001,
    } | given(options[OptimizerOptions])


def _read_data(
    metadata: CheckpointMetadata, data: Data, eval_data: Data | None, options: Keywords, earlier_row_length: int | None
) -> tuple[Loader, ExampleStore | None]:
    run, held_out = options[RunOptions], None
    if eval_data is not None or run.eval_split:
        if run.eval_fraction:
            raise BlockzooError("--eval-fraction makes held-out data, and some is named already. Give one of the two.")
        if eval_data is None and not is_named(data):
            raise BlockzooError("Rows from Python have no splits. Pass eval_data instead of eval_split.")
        source = data if eval_data is None else eval_data
        held_out = batching.read_held_out(metadata, source, options.replace(split=run.eval_split))
        if eval_data is None:
            options = options.replace(split=options[SourceOptions].split or "train")
    splits = held_out is None and bool(run.eval_fraction or options[ExecutionOptions].eval_every)
    # An iterable without a length may have no end.
    streams = options[SourceOptions].streaming or not (is_named(data) or isinstance(data, Sized))
    if streams and splits:
        raise BlockzooError("A stream cannot be split at random. Name held-out data with --eval-data or --eval-split.")
    if streams and earlier_row_length and not options[BatchOptions].row_length:
        options = options.replace(row_length=earlier_row_length)  # reading further must not change the rows

    builder, batches = batching.training_row_builder(metadata, options), options[BatchOptions]
    with closing(batching.read_examples(metadata, data, builder, options)) as examples:
        if splits:
            store, held_out = batching.hold_out(examples, builder, run.eval_fraction)
        elif streams and run.max_steps:
            store = ExampleStore(enough_for(run.max_steps, builder.parts(examples), builder, batches), builder)
        else:
            store = ExampleStore(builder.parts(examples), builder)
    return Loader(store, batches, windowed=streams), held_out


def _named(source: Any) -> Any:
    """A source as a config file can hold it: paths made absolute, and None for rows that came from Python."""
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        return str(path.resolve() if path.exists() else source)
    return [_named(item) for item in source] if is_named(source) else None
