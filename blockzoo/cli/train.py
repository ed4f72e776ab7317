from typing import Annotated, Any

from cyclopts import Parameter

import blockzoo
from blockzoo.cli import flags, terminal
from blockzoo.cli.hosts import HostFlags, join
from blockzoo.options.keywords import flatten


def train(
    *,
    model: flags.Model,
    data: flags.Data,
    output_dir: flags.OutputDir,
    eval_data: Annotated[
        list[str] | None, Parameter(group=flags.MAIN, consume_multiple=True, help="Held-out data to evaluate on.")
    ] = None,
    export_only: Annotated[
        bool, Parameter(group=flags.MAIN, help="Export the last checkpoint, and train no further.")
    ] = False,
    accept_changed_data: Annotated[
        bool, Parameter(group=flags.MAIN, help="Resume although the data, or the way it is encoded, has changed.")
    ] = False,
    config: flags.Config = None,
    training: flags.TrainingFlags = flags.TrainingFlags(),
    json: flags.Json = False,
    hosts: flags.Hosts = HostFlags(),
) -> None:
    """Fine-tune a model, and export it. Run the same command again to resume."""
    reports = join(hosts)
    with terminal.Bar("step") as bar:

        def on_step(metrics: dict[str, Any], steps: int) -> None:
            shown = f"loss {metrics['loss']:.3f}  {metrics['tokens_per_second']:,.0f} tokens/s"
            if _has_answers(metrics):
                shown += f"  reward {metrics['reward']:.3f}  {metrics['tokens_per_pass']:.2f} tokens a pass"
            bar.show(metrics["step"], steps, shown)
            if json:
                terminal.emit(metrics)

        result = blockzoo.train(
            model,
            data,
            output_dir,
            eval_data=eval_data,
            export_only=export_only,
            accept_changed_data=accept_changed_data,
            on_step=on_step if reports else None,
            **flatten(*training),
        )
    if reports and result.metrics and not json:
        first = result.metrics[0]
        last = result.metrics[-1]
        key = "reward" if _has_answers(last) else "loss"
        terminal.say(
            f"Trained {last['step']:,} steps on {last['num_tokens']:,} tokens. "
            f"The {key} was {first[key]:.3f} in the first step and {last[key]:.3f} in the last."
        )


def _has_answers(metrics: dict[str, Any]) -> bool:
    """Whether the step trained on the model's own answers. Its loss then says little."""
    return metrics.keys() >= {"reward", "tokens_per_pass"}
