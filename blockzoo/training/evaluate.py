"""`evaluate`: a model's held-out loss, and with a draft head, how often its drafts are accepted."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.data.readers import Data, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.generation.acceptance import Acceptance, measure_acceptance
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.prompt_file import PromptFile
from blockzoo.models.base import Model
from blockzoo.objectives.registry import choose_objective
from blockzoo.options.data import DataOptions, SourceOptions
from blockzoo.options.generation import GENERATION_GROUPS, DraftOptions
from blockzoo.options.keywords import Keywords, flag, flatten, given
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions
from blockzoo.options.training import EVALUATION_GROUPS, AnswerOptions, EvalOptions
from blockzoo.training.batching import read_held_out
from blockzoo.training.held_out import Evaluation, Evaluator, Progress


@dataclass(frozen=True, kw_only=True)
class DraftEvaluation(Acceptance):
    """The loss is the base's own, since a head changes no output. Rows that hold only questions have none."""

    loss: float | None = None
    perplexity: float | None = None
    tokens: int = 0
    standard_error: float = 0.0
    is_bound: bool = False


def evaluate(model: Model | Source, data: Data, **options: Any) -> Any:
    """The held-out loss of a model, and with `draft` its acceptance too. The options are those of `blockzoo eval`."""
    return run_evaluation(model, data, Keywords(options, *EVALUATION_GROUPS))


def run_evaluation(
    model: Model | Source, data: Data, options: Keywords, progress: Progress | None = None
) -> Evaluation | DraftEvaluation:
    if options[DraftOptions].draft is not None:
        return _evaluate_draft(model, data, options, progress)
    for name in given(options[AnswerOptions]):
        raise BlockzooError(f"{flag(name)} is for evaluating a draft head. Add --draft, or leave it out.")
    metadata = open_checkpoint(model, options[DiffusionOptions], options[HubOptions].revision)
    evaluator = _evaluator(metadata, data, options)
    return evaluator(for_inference(model, metadata, options[MeshOptions].mesh, default_axis="fsdp"), progress)


def _evaluate_draft(model: Model | Source, data: Data, options: Keywords, progress: Progress | None) -> DraftEvaluation:
    shared = flatten(options[HubOptions], options[DiffusionOptions], options[DraftOptions], options[MeshOptions])
    # `eval` has no --generation-config, and False leaves out the note that would offer it.
    sampling = given(options[AnswerOptions]) | {"seed": options[EvalOptions].seed, "generation_config": False}
    setup = GenerationSetup(model, Keywords(shared | sampling, *GENERATION_GROUPS))
    source = options[SourceOptions]
    data = list(data) if isinstance(data, Iterator) else data  # it is read several times
    prompts = PromptFile(setup.requests, partial(read_rows, data, source, held_out=True), source.column_names)
    evaluator = _evaluator(setup.metadata, data, options) if prompts.has_references else None
    base = setup.load_model(only_decodes=evaluator is None)
    generator = setup.generator(base)  # this refuses a wrong base, so it comes before the slow work
    loss = asdict(evaluator(base)) if evaluator else {}
    return DraftEvaluation(**asdict(measure_acceptance(generator, prompts, progress)), **loss)


def _evaluator(metadata: CheckpointMetadata, data: Data, options: Keywords) -> Evaluator:
    """For the loss of the checkpoint's default objective."""
    objective = choose_objective(metadata, {})
    store = read_held_out(metadata, data, objective.row_builder(metadata, options[DataOptions].scope), options)
    return Evaluator(objective, store, options[EvalOptions])
