"""Resolve a run's configuration before its weights load: the objective, the data and every default."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.provenance import Provenance
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.readers import Data, is_named
from blockzoo.errors import BlockzooError
from blockzoo.objectives.base import Objective
from blockzoo.objectives.lora import with_checked_lora
from blockzoo.objectives.registry import choose_objective, get_objective
from blockzoo.objectives.training_data import TrainingData, is_stream, max_length, read_held_out
from blockzoo.ops.backend import choose_backend
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.functions import PassedFunction
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, HubOptions, TemplateOptions, WeightOptions
from blockzoo.options.training import ExecutionOptions, HeadOptions, OptimizerOptions, RunOptions
from blockzoo.options.types import Quantization
from blockzoo.training.run.record import RunRecord

log = logging.getLogger(__name__)

Regenerate = Callable[[Data, SourceOptions], Path]  # gives a file of the same rows, with the base's own answers


class Task(NamedTuple):
    """What a run trains, as far as that is known before its data is read."""

    metadata: CheckpointMetadata  # as the objective prepared it
    objective: Objective
    options: Keywords  # with the objective's defaults filled in

    @property
    def row_builder(self) -> RowBuilder:
        return self.objective.row_builder(self.metadata, self.options[DataOptions].scope)

    @property
    def quantize(self) -> Quantization | None:
        """The format of the frozen base. A full fine-tune has none, and passes --quantize on to its head."""
        return self.options[WeightOptions].quantize if self.objective.freezes_base(self.options) else None

    def quantize_of(self, reference: CheckpointMetadata | None) -> Quantization | None:
        """As a reference, the run's own base is rounded too, or the two would differ at once. A teacher is not."""
        return self.quantize if reference is self.metadata else None


@dataclass(frozen=True)
class RunConfig:
    metadata: CheckpointMetadata
    objective: Objective
    options: Keywords  # with every default filled in
    sources: dict[str, Any]  # the model and the data, as a config file names them
    data: TrainingData
    held_out: ExampleStore | None
    steps: int

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make `train` repeat the run."""
        options = self.options.flat.items()
        return self.sources | {
            name: str(value) if isinstance(value, PassedFunction) else value for name, value in options
        }


def resolve_task(source: Source, options: Keywords) -> Task:
    paths = {name: options.flat[name] for name in ("draft", "teacher", "chat_template")}
    options = options.replace(**{name: _named(path) for name, path in paths.items() if path})
    if head_data := options[HeadOptions].head_data:
        options = options.replace(head_data=_named(head_data))
    run = options[RunOptions]
    asked = options.flat
    if run.objective is not None:
        get_objective(run.objective)  # a wrong name is refused before anything is downloaded
    metadata = CheckpointMetadata.read(source, options[HubOptions].revision)
    if run.tokenizer:
        metadata = metadata.with_tokenizer(run.tokenizer)
    metadata = metadata.with_chat_template(options[TemplateOptions].chat_template)
    if run.from_scratch:
        metadata = replace(metadata, provenance=Provenance(), wrapper=None)
    objective = choose_objective(metadata, asked)
    metadata = _with_rope_for_max_length(metadata, objective, options)
    defaults = {
        "objective": objective.name,
        "dtype": metadata.dtype if options[HeadOptions].with_head else "float32",
        "learning_rate": 6e-4 if run.from_scratch else 2e-4 if run.lora_rank else 5e-5,
        "epochs": None if run.max_steps else 1.0,
        "balance_loss_weight": metadata.config.balance_loss_weight,
        "router_bias_rate": 0.0 if run.lora_rank else 0.001,
        **{name: value for name, value in asdict(objective).items() if name in asked},
        **objective.defaults(metadata, options),
    }
    options = options.replace(**{name: value for name, value in defaults.items() if asked[name] is None})
    options = with_checked_lora(options, metadata)
    if options[WeightOptions].quantize and not (objective.freezes_base(options) or options[HeadOptions].with_head):
        raise BlockzooError(
            "--quantize is for a frozen base, and this run trains all weights. Add --lora-rank, or leave it out."
        )
    return Task(objective.prepare_checkpoint(metadata, options[DiffusionOptions]), objective, options)


def _with_rope_for_max_length(
    metadata: CheckpointMetadata, objective: Objective, options: Keywords
) -> CheckpointMetadata:
    """Past its original context, LongRoPE takes its long factors. That changes the model, so the run must export it."""
    length = options[DataOptions].max_length or 0
    longest = metadata.config.rope.longest
    if not longest or length <= longest:
        return metadata
    if objective.freezes_base(options) and not objective.writes_adapter(options):
        raise BlockzooError(
            f"--max-length is {length:,}, and past {longest:,} tokens this base needs LongRoPE's long factors. "
            f"The run exports only a {objective.product}, so it cannot change the base. Lower --max-length, or train "
            "on a copy from `blockzoo convert --long-context`."
        )
    return metadata.with_long_context()


def warn_of_ignored_noise(metadata: CheckpointMetadata) -> None:
    settings = ((key, value) for key, value in metadata.json.items() if re.search("dropout|pdrop|jitter", key))
    if asked := [f"{key} {value}" for key, value in settings if isinstance(value, int | float) and value]:
        log.warning("config.json asks for %s. blockzoo trains without dropout and router noise.", " and ".join(asked))


def fixed_options(task: Task, earlier: RunRecord | None) -> Keywords:
    """Fill in the defaults that need no data. `earlier` is the record of a run that is resumed."""
    metadata, _, options = task
    run = options[RunOptions]
    resolved: dict[str, Any] = {
        "batch_size": options[BatchOptions].rows,
        "epochs": None if run.max_steps else run.epochs,
        "max_length": max_length(metadata, options[DataOptions]),
        "attention": choose_backend().for_training(options[ExecutionOptions], None).attention_kernel,
    }
    if earlier and options[OptimizerOptions].warmup_steps is None:  # a run that is extended keeps its warm-up
        resolved["warmup_steps"] = earlier.config.warmup_steps
    if settings := metadata.diffusion:
        # The mask token is left out: a token that is named keeps its row, so the run could not be repeated.
        resolved |= {"contract": settings.contract, "block_size": settings.block_size, "context": settings.context}
    return options.replace(**resolved)


def resolve_run(
    task: Task, data: Data, eval_data: Data | None, earlier: RunRecord | None, regenerate: Regenerate | None
) -> RunConfig:
    """Read the data, and fill in the defaults that depend on it."""
    run = task.options[RunOptions]
    options = fixed_options(task, earlier)
    training_data, held_out = _read_data(task, data, eval_data, earlier, regenerate)
    if run.max_steps and run.epochs:
        log.warning("--max-steps is given, so --epochs is ignored.")
    steps = run.max_steps or _steps_for(run.epochs or 1.0, training_data, earlier)
    if options[OptimizerOptions].warmup_steps is None:
        options = options.replace(warmup_steps=min(math.ceil(steps / 10), 100))
    sources = {"model": _named(task.metadata.source), "data": _named(data), "eval_data": _named(eval_data)}
    return RunConfig(task.metadata, task.objective, options, sources, training_data, held_out, steps)


def _steps_for(epochs: float, data: TrainingData, earlier: RunRecord | None) -> int:
    """The steps of this many epochs. A resumed run whose data has shrunk keeps its length, and so its schedule."""
    if earlier and earlier.config.epochs and epochs >= earlier.config.epochs:
        return max(data.loader.steps(epochs), earlier.steps)
    return data.loader.steps(epochs)


def _read_data(
    task: Task, data: Data, eval_data: Data | None, earlier: RunRecord | None, regenerate: Regenerate | None
) -> tuple[TrainingData, ExampleStore | None]:
    """The source of the training batches, and the held-out examples if there are any."""
    metadata, objective, options = task
    run = options[RunOptions]
    held_out = None
    if eval_data is not None or run.eval_split:
        if run.eval_fraction:
            raise BlockzooError("--eval-fraction makes held-out data, and some is named already. Give one of the two.")
        if eval_data is None and not is_named(data):
            raise BlockzooError("Rows from Python have no splits. Pass eval_data instead of eval_split.")
        source = data if eval_data is None else eval_data
        held_out = read_held_out(metadata, source, task.row_builder, options.replace(split=run.eval_split))
        if eval_data is None:
            options = options.replace(split=options[SourceOptions].split or "train")
    if regenerate:
        data = regenerate(data, options[SourceOptions])
        options = options.replace(**asdict(SourceOptions()))
    if earlier and is_stream(data, options[SourceOptions]) and not options[BatchOptions].row_length:
        options = options.replace(row_length=earlier.row_length)  # reading further must not change the rows
    holds_out = held_out is None and _holds_out(options, earlier)
    training_data, split_off = objective.read_data(metadata, data, options, holds_out=holds_out)
    return training_data, split_off if holds_out else held_out


def _holds_out(options: Keywords, earlier: RunRecord | None) -> bool:
    """Whether a part of the data is held out, if no other is named."""
    if options[RunOptions].eval_fraction or options[ExecutionOptions].watches_held_out:
        return True
    if earlier and (options[HeadOptions].with_head or earlier.settings.get("with_head")):
        return earlier.digests.held_out is not None  # a head may be added or dropped, and the data must not change
    return bool(options[HeadOptions].with_head)


def _named(source: Any) -> Any:
    """A source as a config file can hold it: paths made absolute, and None for rows that came from Python."""
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser()
        return str(path.resolve() if path.exists() else source)
    return [_named(item) for item in source] if is_named(source) else None
