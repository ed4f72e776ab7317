from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import blockzoo
from blockzoo.cli import flags, terminal
from blockzoo.cli.hosts import HostFlags, join
from blockzoo.options.keywords import flatten

if TYPE_CHECKING:
    from blockzoo.training.run.metrics import TrainResult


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
    with terminal.Bar("") as bar:
        result = blockzoo.train(
            model,
            data,
            output_dir,
            eval_data=eval_data,
            export_only=export_only,
            accept_changed_data=accept_changed_data,
            on_step=(lambda metrics, _: terminal.emit(metrics)) if reports and json else None,
            on_progress=bar.show_stage if reports else None,
            **flatten(*training),
        )
    if json and (head := result.head):
        terminal.emit(
            {"stage": "report", **(asdict(head.speed_up) if head.speed_up else {}), "commands": head.commands}
        )
    if reports and result.metrics and not json:
        _summarise(result)


def _summarise(result: "TrainResult") -> None:
    from blockzoo.training.run.metrics import has_answers

    first = result.metrics[0]
    last = result.metrics[-1]
    key = "reward" if has_answers(last) else "loss"
    terminal.say(
        f"Trained {last['step']:,} steps on {last['num_tokens']:,} tokens. "
        f"The {key} was {first[key]:.3f} in the first step and {last[key]:.3f} in the last."
    )
    if result.head is None:
        return
    if result.initial_eval_loss is not None and result.eval_loss is not None:
        terminal.say(f"The held-out loss went from {result.initial_eval_loss:.3f} to {result.eval_loss:.3f}.")
    for line in result.head.speed_up.describe() if result.head.speed_up else ():
        terminal.say(line)
    for engine, command in result.head.commands.items():
        terminal.say(f"\nTo serve it with {engine}:\n{indent(command, '  ')}")
