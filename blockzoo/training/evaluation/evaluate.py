"""`evaluate`: a model's held-out loss, how good its answers are, and how often its drafts are accepted."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import jax

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.data.readers import Data, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.generation.answer_scores import AnswerScorer, AnswerScores, Judged
from blockzoo.generation.decoders.policy import NamedSchedule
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
from blockzoo.training.evaluation.acceptance import DraftCounts, tokens_of
from blockzoo.training.evaluation.held_out import Evaluation, Evaluator, Progress
from blockzoo.training.evaluation.report import Report, page_writer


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
    """With None for a slot, a kind of text or a range of depths that never came up."""

    schedule: Schedule  # the one that verified the last drafts, whether the user or the default chose it
    acceptance: list[float | None]  # for each slot, the share of its drafts that were kept, with those before it
    acceptance_by_kind: dict[str, float | None]  # the share of the tokens that were accepted drafts
    acceptance_by_depth: dict[str, float | None]  # the same, by the tokens that came before


def evaluate(model: Model | Source, data: Data, **options: Any) -> Any:
    """The held-out loss of a model, and with `generate` or `draft` its answers' scores. Options are those of `eval`."""
    return run_evaluation(model, data, Keywords(options, *EVALUATION_GROUPS))


def run_evaluation(
    model: Model | Source, data: Data, options: Keywords, progress: Progress | None = None
) -> Evaluation | AnswerEvaluation:
    scoring = options[ScoringOptions]
    if scoring.generate or scoring.report is not None or options[DraftOptions].draft is not None:
        with ExitStack() as stack:
            write_row = write_page = None
            with together():
                if scoring.report is not None and is_leader():
                    write_page = stack.enter_context(page_writer(scoring.report))
                if scoring.output is not None and is_leader():
                    write_row = stack.enter_context(row_writer(output_path(scoring.output, "--output")))
            return _evaluate_answers(model, data, options, write_row, write_page, progress)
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
    write_row: Callable[[dict[str, Any]], None] | None,
    write_page: Callable[[str], None] | None,
    progress: Progress | None,
) -> AnswerEvaluation:
    shared = flatten(*(options[group] for group in GENERATION_GROUPS if group in EVALUATION_GROUPS))
    # `eval` has no --generation-config, and False leaves out the note that would offer it.
    sampling = given(options[AnswerOptions]) | {"seed": options[EvalOptions].seed, "generation_config": False}
    setup = GenerationSetup(model, Keywords(shared | sampling, *GENERATION_GROUPS))
    source = options[SourceOptions]
    scoring = options[ScoringOptions]
    drafts = setup.can_draft and options[DraftOptions].schedule != "plain" and not setup.metadata.diffusion
    if scoring.report is not None and not drafts:
        raise BlockzooError(
            "--report shows drafts, so it needs a model that drafts or a draft head, and no --schedule plain. "
            "Add --draft, or use --output for the answers alone."
        )
    data = list(data) if isinstance(data, Iterator) else data  # it is read several times
    rows = partial(read_rows, data, source, held_out=True)
    prompts = PromptFile(setup.requests, rows, source.column_names, every_turn=True)
    scorer = AnswerScorer(prompts, scoring.answer_pattern)
    evaluator = _evaluator(setup.metadata, data, options) if prompts.has_references else None
    base = setup.load_model()
    # --draft alone and --report ask how good the head is, so all its slots are used, whether they pay or not.
    uses_all_drafts = not scoring.generate or scoring.report is not None
    generator = setup.generator(base, uses_all_drafts=uses_all_drafts)  # it refuses a wrong base early
    counts = DraftCounts()
    report = Report(prompts.count)

    def on_answer(judged: Judged) -> None:
        if write_row:
            write_row(judged.as_row())
        if drafts:
            counts.add(tokens := tokens_of(judged.answer, judged.question.request, setup.metadata.tokenizer))
            if write_page:
                report.add(judged, tokens)

    results = asdict(evaluator(base)) if evaluator else {}
    results |= asdict(scorer(generator, on_answer, progress, traces=drafts))
    if not setup.can_draft:
        return AnswerEvaluation(**results)
    policy = generator.runner.policy
    has_drafted = any(share is not None for share in policy.acceptance)  # the default may find that none would pay
    result = DraftEvaluation(
        schedule=policy.schedule,
        acceptance=policy.acceptance,
        acceptance_by_kind={kind: x.share if has_drafted else None for kind, x in counts.by_kind.items()},
        acceptance_by_depth={depth: x.share if has_drafted else None for depth, x in counts.by_depth.items()},
        **results,
    )
    if write_page:
        assert isinstance(policy, NamedSchedule)
        page = report.page(
            policy.expected_speeds(base.backend),
            model=str(setup.metadata.source),
            head=options[DraftOptions].draft,
            device=jax.local_devices()[0].device_kind,
            result=result,
            offered=policy.offered.tolist(),
            counts=counts,
        )
        write_page(page)
    return result


def _evaluator(metadata: CheckpointMetadata, data: Data, options: Keywords) -> Evaluator:
    """An evaluator for the loss of the checkpoint's default objective."""
    objective = choose_objective(metadata, {})
    store = read_held_out(metadata, data, objective.row_builder(metadata, options[DataOptions].scope), options)
    return Evaluator(objective, store, options[EvalOptions])
