from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators
from rich.text import Text

from blockzoo.cli import flags, terminal
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.training import TRAINING_GROUPS

if TYPE_CHECKING:
    from blockzoo.training.preview import Token

_PROMPT = "dim"
_ANSWER = "green"
_MASKED = "black on yellow"
_EDGE = "blue"
_UNUSED = Parameter(group=flags.MAIN, help="Not used. It is taken so that a train command runs unchanged.")


def data(
    *,
    model: flags.Model,
    data: flags.Data,
    show: Annotated[int, Parameter(group=flags.MAIN, validator=validators.Number(gte=0), help="Examples to draw.")] = 3,
    output_dir: Annotated[str | None, _UNUSED] = None,
    eval_data: Annotated[list[str] | None, _UNUSED, Parameter(consume_multiple=True)] = None,
    config: flags.Config = None,
    training: flags.TrainingFlags = flags.TrainingFlags(),
    json: flags.Json = False,
) -> None:
    """Show what train would learn, given the same flags. With --json, print every example."""
    keywords = Keywords(flatten(*training), *TRAINING_GROUPS)
    from blockzoo.training.preview import Preview

    preview = Preview(model, data, keywords)
    if json:
        for record in preview.records():
            terminal.emit(record)
        return
    legend = Text.assemble(("prompt", _PROMPT), "  ", ("⟦answer⟧", _ANSWER))
    if preview.is_diffusion:
        masked = "masked in one draw" if terminal.out.color_system else "░ masked in one draw"
        legend += Text.assemble("  ", (masked, _MASKED), "  ", ("│", _EDGE), " block edge")
    terminal.out.print(legend)
    for number, tokens in enumerate(islice(preview.tokens(), show), 1):
        terminal.out.print(Text(f"\nExample {number}, {len(tokens)} tokens", "bold"))
        terminal.out.print(_drawn(tokens))
    terminal.say("\n" + _summary(preview.summary()))


def _drawn(tokens: list["Token"]) -> Text:
    text = Text()
    in_answer = False
    for token in tokens:
        if in_answer and not token.is_answer:
            text.append("⟧", _ANSWER)
        if token.starts_block:
            text.append("│", _EDGE)
        if token.is_answer and not in_answer:
            text.append("⟦", _ANSWER)
        in_answer = token.is_answer
        shown = terminal.plain(token.text).replace("\n", "↵\n")
        if token.is_masked and not terminal.out.color_system:
            shown = "░" * len(shown)
        text.append(shown, _MASKED if token.is_masked else _ANSWER if in_answer else _PROMPT)
    return text.append("⟧", _ANSWER)


def _summary(facts: dict[str, Any]) -> str:
    return (
        "Examples  {examples:,}, with {tokens:,} tokens, of which {scored:,} are in scope\n"
        "Lengths   shortest {shortest:,}, median {median:,}, 95% up to {high:,}, longest {longest:,}\n"
        "Packing   {rows:,} rows of {row_length:,} slots, {fill:.1%} full\n"
        "Epoch     {steps:,} steps of {batch_size} rows"
    ).format(**facts)
