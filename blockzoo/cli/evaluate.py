from dataclasses import asdict

from blockzoo import options
from blockzoo.cli import flags, terminal
from blockzoo.cli.progress import Bar


def evaluate(
    *,
    model: flags.Model,
    data: flags.Data,
    json: flags.Json = False,
    source: flags.Source = options.SourceOptions(),
    reading: flags.Reading = options.DataOptions(),
    bound: flags.Bound = options.EvalOptions(),
    diffusion: flags.Diffusion = options.DiffusionOptions(),
) -> None:
    """Measure the loss on held-out data. For a diffusion model, it is an upper bound."""
    keywords = options.Keywords(options.flatten(source, reading, bound, diffusion), *options.EVALUATION_GROUPS)
    from blockzoo.training.evaluation import run_evaluation

    with Bar("example") as bar:
        result = run_evaluation(model, data, keywords, bar.show)
    if json:
        terminal.emit(asdict(result))
        return
    relation = "<=" if result.is_bound else "="
    error = f" (standard error {result.standard_error:.4f})" if result.standard_error else ""
    terminal.say(
        f"loss {relation} {result.loss:.4f}{error}, perplexity {relation} {result.perplexity:,.2f}, "
        f"over {result.tokens:,} tokens"
    )
