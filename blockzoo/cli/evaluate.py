from dataclasses import asdict

from blockzoo.cli import flags, terminal
from blockzoo.cli.hosts import HostFlags, join
from blockzoo.options.data import DataOptions, SourceOptions
from blockzoo.options.generation import DraftOptions
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.training import EVALUATION_GROUPS, AnswerOptions, EvalOptions, ScoringOptions


def evaluate(
    *,
    model: flags.Model,
    data: flags.Data,
    inference: flags.InferenceFlags = flags.InferenceFlags(),
    json: flags.Json = False,
    source: flags.Source = SourceOptions(),
    reading: flags.Reading = DataOptions(),
    bound: flags.Bound = EvalOptions(),
    scoring: flags.Scoring = ScoringOptions(),
    answers: flags.Answers = AnswerOptions(),
    hosts: flags.Hosts = HostFlags(),
) -> None:
    """Measure the held-out loss, or a diffusion model's bound on it. With --generate, judge its answers too."""
    keywords = Keywords(flatten(source, reading, bound, scoring, answers, *inference), *EVALUATION_GROUPS)
    reports = join(hosts)
    from blockzoo.training.evaluation.evaluate import AnswerEvaluation, DraftEvaluation, run_evaluation

    with terminal.Bar("example") as bar:
        result = run_evaluation(model, data, keywords, bar.show if reports else None)
    if not reports:
        return
    if json:
        terminal.emit(asdict(result))
        return
    if result.loss is not None:
        relation = "<=" if result.is_bound else "="
        error = f" (standard error {result.standard_error:.4f})" if result.standard_error else ""
        terminal.say(
            f"loss {relation} {result.loss:.4f}{error}, perplexity {relation} {result.perplexity:,.2f}, "
            f"over {result.tokens:,} tokens"
        )
    if not isinstance(result, AnswerEvaluation):
        return
    if result.exact_match is not None:
        terminal.say(f"exact match {result.exact_match:.1%}")
    if result.tool_call_accuracy is not None:
        terminal.say(f"tool calls right {result.tool_call_accuracy:.1%}")
    chosen = keywords[DraftOptions].schedule
    how = f" with --schedule {chosen}" if chosen else ""
    terminal.say(
        f"{result.tokens_per_pass:.2f} tokens a pass{how} and {result.tokens_per_second:,.1f} a second, "
        f"over {result.new_tokens:,} tokens in {result.answers:,} answers"
    )
    if not isinstance(result, DraftEvaluation) or not result.acceptance:
        return
    terminal.say(f"drafts accepted, by slot: {'  '.join(map(_percent, result.acceptance))}")
    for name, shares in (("kind", result.acceptance_by_kind), ("depth", result.acceptance_by_depth)):
        terminal.say(f"tokens drafted, by {name}: {', '.join(f'{key} {_percent(x)}' for key, x in shares.items())}")
    if None in result.acceptance and scoring.generate and scoring.report is None and not chosen:
        terminal.note("A slot with - was never used, as the default drafts only what pays. --report tries them all.")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
