import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.live import Live
from rich.text import Text

from blockzoo.cli import flags, terminal
from blockzoo.cli.generate import conclude
from blockzoo.errors import BlockzooError
from blockzoo.options.generation import GENERATION_GROUPS, SamplingOptions
from blockzoo.options.keywords import Keywords, flatten

if TYPE_CHECKING:
    from blockzoo.data.rows.messages import Message
    from blockzoo.generation.results import Update


def chat(
    *,
    model: flags.Model,
    system: Annotated[str | None, Parameter(group=flags.MAIN, help="A system message.")] = None,
    inference: flags.InferenceFlags = flags.InferenceFlags(),
    json: flags.Json = False,
    sampling: flags.Sampling = SamplingOptions(),
) -> None:
    """Talk to a model, and watch each block fill in. With --tools, you type the result of each call."""
    keywords = Keywords(flatten(sampling, *inference), *GENERATION_GROUPS)
    from blockzoo.generation.generator import GenerationSetup
    from blockzoo.generation.parsing.formats import answer_format

    setup = GenerationSetup(model, keywords)
    generator = setup.generator(setup.load_model())
    terminal.note("/reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history = opening
    calls: list[dict[str, Any]] = []  # that wait for their results
    for turn, line in enumerate(_lines()):
        if line == "/reset":
            history = opening
            calls = []
            continue
        asked = [*history, _result(calls[0], line) if calls else {"role": "user", "content": line}]
        if len(calls) > 1:
            history = asked
            calls = _awaited(calls[1:])
            continue
        try:
            updates = generator.stream(setup.requests.build(line if setup.requests.raw else asked, turn))
            *_, last = updates if json else _drawn(updates) if terminal.out.is_terminal else _printed(updates)
        except BlockzooError as error:
            if not sys.stdin.isatty():
                raise
            terminal.error(f"{error} /reset starts again.")
        except KeyboardInterrupt:
            terminal.note("(stopped, and left out of the conversation)")
        else:
            assert last.result
            history = [*asked, answer_format(setup.metadata.tokenizer).for_template(last.result)]
            terminal.emit(last.result.as_json()) if json else conclude(last.result)
            calls = _awaited((last.result.message or {}).get("tool_calls", []))


def _awaited(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if calls:
        terminal.note(f"Type the result of {calls[0]['function']['name']}.")
    return calls


def _result(call: dict[str, Any], text: str) -> "Message":
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    with suppress(EOFError):
        while (line := input("\n> " if is_typed else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line


def _printed(updates: Iterable["Update"]) -> Iterator["Update"]:
    """Reasoning goes to standard error, so that a pipe gets the content alone."""
    has_content = is_reasoning = False
    for update in updates:
        is_reasoning |= bool(update.reasoning)
        terminal.note(update.reasoning, end="")
        if is_reasoning and (update.content or update.result):
            is_reasoning = False
            terminal.note("\n")
        has_content |= bool(update.content)
        only_calls = update.result and not has_content and "tool_calls" in (update.result.message or {})
        terminal.say(update.content, end="\n" if update.result and not only_calls else "")
        yield update


def _drawn(updates: Iterable["Update"]) -> Iterator["Update"]:
    """Show the answer with its canvas. Only the last line is redrawn, so an answer may be longer than the screen."""
    line = Text(overflow="fold")
    is_reasoning = False
    with Live(Text("…", "dim"), console=terminal.out, auto_refresh=False) as live:
        live.refresh()
        for update in updates:
            is_reasoning |= bool(update.reasoning)
            line.append(terminal.plain(update.reasoning), "dim")
            if is_reasoning and update.content:
                is_reasoning = False
                line.append("\n\n")
            *finished, line = line.append(terminal.plain(update.content)).split("\n", allow_blank=True)
            shown = line.copy()
            for token in update.canvas:
                shown.append(*(("░", "dim") if token is None else (terminal.plain(token).replace("\n", "↵"), "cyan")))
            live.update(shown, refresh=True)
            for text in finished:
                live.console.print(text, soft_wrap=False)
            yield update
