import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.live import Live
from rich.text import Text

from blockzoo.cli import flags, terminal
from blockzoo.cli.generate import describe
from blockzoo.errors import BlockzooError
from blockzoo.options.generation import GENERATION_GROUPS, SamplingOptions
from blockzoo.options.keywords import Keywords, flatten

if TYPE_CHECKING:
    from blockzoo.generation.results import Update


def chat(
    *,
    model: flags.Model,
    system: Annotated[str | None, Parameter(group=flags.MAIN, help="A system message.")] = None,
    inference: flags.InferenceFlags = flags.InferenceFlags(),
    json: flags.Json = False,
    sampling: flags.Sampling = SamplingOptions(),
) -> None:
    """Talk to a model, and watch each block fill in."""
    keywords = Keywords(flatten(sampling, *inference), *GENERATION_GROUPS)
    from blockzoo.generation.generator import GenerationSetup

    setup = GenerationSetup(model, keywords)
    generator = setup.generator(setup.load_model())
    terminal.note("/reset forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    for turn, line in enumerate(_lines()):
        if line == "/reset":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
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
            history = [*asked, {"role": "assistant", "content": last.result.text}]
            terminal.emit(last.result.as_json()) if json else terminal.note(describe(last.result))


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
    for update in updates:
        terminal.say(update.text, end="\n" if update.result else "")
        yield update


def _drawn(updates: Iterable["Update"]) -> Iterator["Update"]:
    """Show the answer with its canvas. Only the last line is redrawn, so an answer may be longer than the screen."""
    line = ""
    with Live(Text("…", "dim"), console=terminal.out, auto_refresh=False) as live:
        live.refresh()
        for update in updates:
            *finished, line = (line + terminal.plain(update.text)).split("\n")
            shown = Text(line, overflow="fold")
            for token in update.canvas:
                shown.append(*(("░", "dim") if token is None else (terminal.plain(token).replace("\n", "↵"), "cyan")))
            live.update(shown, refresh=True)
            for text in finished:
                live.console.print(text, soft_wrap=False)
            yield update
