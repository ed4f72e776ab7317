from dataclasses import asdict

from blockzoo import options
from blockzoo.cli import flags, terminal
from blockzoo.cli.hosts import HostFlags, join
from blockzoo.cli.progress import Bar


def evaluate(
    *,
    model: flags.Model,
    data: flags.Data,
    json: flags.Json = False,
    source: flags.Source = options.SourceOptions(),
    reading: flags.Reading = options.DataOptions(),
    bound: flags.Bound = options.EvalOptions(),
    drafting: flags.Drafting = options.DraftOptions(),
    trial: flags.Trial = options.TrialOptions(),
    diffusion: flags.Diffusion = options.DiffusionOptions(),
    devices: flags.Devices = options.MeshOptions(),
    hosts: flags.Hosts = HostFlags(),
) -> None:
    """Measure the loss on held-out data. For a diffusion model, it is an upper bound. Or try a draft head."""
    values = options.flatten(source, reading, bound, drafting, trial, diffusion, devices)
    keywords = options.Keywords(values, *options.EVALUATION_GROUPS)
    reports = join(hosts)
    from blockzoo.training.evaluate import DraftEvaluation, run_evaluation

    with Bar("example") as bar:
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
    if isinstance(result, DraftEvaluation):
        terminal.say(
            f"{result.tokens_per_pass:.2f} tokens a pass with --schedule {result.schedule}, "
            f"over {result.new_tokens:,} tokens in {result.answers:,} answers\n"
            f"drafts accepted, by slot: {'  '.join(f'{share:.0%}' for share in result.acceptance)}"
        )
