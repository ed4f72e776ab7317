"""`evaluate`: a model's held-out loss, how good its answers are, and how often its drafts are accepted."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.data.readers import Data, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.generation.answer_scores import AnswerScorer, AnswerScores
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.prompt_file import PromptFile, row_writer
from blockzoo.models.base import Model
from blockzoo.objectives.registry import choose_objective
from blockzoo.objectives.training_data import read_held_out
from blockzoo.options.data import DataOptions, SourceOptions
from blockzoo.options.generation import GENERATION_GROUPS, DraftOptions
from blockzoo.options.keywords import Keywords, flag, flatten, given
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.training import EVALUATION_GROUPS, AnswerOptions, EvalOptions, ScoringOptions
from blockzoo.options.types import Schedule
from blockzoo.sharding.hosts import is_leader, together
from blockzoo.training.evaluation.held_out import Evaluation, Evaluator, Progress


@dataclass(frozen=True, kw_only=True)
class AnswerEvaluation(AnswerScores):
    """The answers' scores, and the model's held-out loss unless the rows hold only questions."""

    loss: float | None = None
    perplexity: float | None = None
    tokens: int = 0
    standard_error: float = 0.0
    is_bound: bool = False


@dataclass(frozen=True, kw_only=True)
class DraftEvaluation(AnswerEvaluation):
    schedule: Schedule  # the last one, if the clock has picked it
    acceptance: list[
        float | None
    ]  # for each slot, the share of its drafts that were kept; those before it were kept too


def evaluate(model: Model | Source, data: Data, **options: Any) -> Any:
    """The held-out loss of a model, and with `generate` or `draft` its answers' scores. Options are those of `eval`."""
    return run_evaluation(model, data, Keywords(options, *EVALUATION_GROUPS))


def run_evaluation(
    model: Model | Source, data: Data, options: Keywords, progress: Progress | None = None
) -> Evaluation | AnswerEvaluation:
    scoring = options[ScoringOptions]
    if scoring.generate or options[DraftOptions].draft is not None:
        with ExitStack() as stack:
            write = None
            with together():
                if scoring.output is not None and is_leader():
                    write = stack.enter_context(row_writer(output_path(scoring.output, "--output")))
            return _evaluate_answers(model, data, options, write, progress)
    for name in (given(options[AnswerOptions]) | given(options[DraftOptions]) | given(scoring)).keys() - {"generate"}:
        raise BlockzooError(f"{flag(name)} is for evaluating answers. Add --draft or --generate, or leave it out.")
    metadata = open_checkpoint(model, options[DiffusionOptions], options[HubOptions].revision)
    evaluator = _evaluator(metadata.with_chat_template(options[TemplateOptions].chat_template), data, options)
    mesh = options[MeshOptions].mesh
    quantize = options[WeightOptions].quantize
    return evaluator(for_inference(model, metadata, mesh, default_axis="fsdp", quantize=quantize), progress)


def _evaluate_answers(
    model: Model | Source,
    data: Data,
    options: Keywords,
    write: Callable[[dict[str, Any]], None] | None,
    progress: Progress | None,
) -> AnswerEvaluation:
    shared = flatten(*(options[group] for group in GENERATION_GROUPS if group in EVALUATION_GROUPS))
    # `eval` has no --generation-config, and False leaves out the note that would offer it.
    sampling = given(options[AnswerOptions]) | {"seed": options[EvalOptions].seed, "generation_config": False}
    setup = GenerationSetup(model, Keywords(shared | sampling, *GENERATION_GROUPS))
    source = options[SourceOptions]
    scoring = options[ScoringOptions]
    data = list(data) if isinstance(data, Iterator) else data  # it is read several times
    rows = partial(read_rows, data, source, held_out=True)
    prompts = PromptFile(setup.requests, rows, source.column_names, every_turn=True)
    scorer = AnswerScorer(prompts, scoring.answer_pattern)
    evaluator = _evaluator(setup.metadata, data, options) if prompts.has_references else None
    base = setup.load_model()
    # --draft alone asks how good the head is, so all its slots are used, whether they pay or not.
    generator = setup.generator(base, uses_all_drafts=not scoring.generate)  # it refuses a wrong base early
    results = (asdict(evaluator(base)) if evaluator else {}) | asdict(scorer(generator, write, progress))
    if not setup.can_draft:
        return AnswerEvaluation(**results)
    policy = generator.runner.policy
    return DraftEvaluation(schedule=policy.schedule, acceptance=policy.acceptance, **results)


def _evaluator(metadata: CheckpointMetadata, data: Data, options: Keywords) -> Evaluator:
    """An evaluator for the loss of the checkpoint's default objective."""
    objective = choose_objective(metadata, {})
    store = read_held_out(metadata, data, objective.row_builder(metadata, options[DataOptions].scope), options)
    return Evaluator(objective, store, options[EvalOptions])
