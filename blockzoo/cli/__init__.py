"""The command line: the only part that prints. Commands import JAX when they run, so that --help is quick."""

import gc
import os
import sys
from collections.abc import Callable, Sequence

import cyclopts
import pydantic

from blockzoo import __version__
from blockzoo.cli import chat, convert, data, evaluate, generate, inspect, plan, serve, terminal, train, verify
from blockzoo.cli.config_file import with_config
from blockzoo.cli.process import keep_compiled_programs, restart_with_huge_pages
from blockzoo.errors import BlockzooError, reworded
from blockzoo.options.keywords import refuse_unsupported_mode

app = cyclopts.App(
    name="blockzoo",
    help="Turn a Hugging Face language model into one that writes several tokens a pass.",
    version=__version__,
    help_format="plaintext",
    default_parameter=cyclopts.Parameter(negative=()),
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "eval": evaluate.evaluate,
    "generate": generate.generate,
    "chat": chat.chat,
    "serve": serve.serve,
    "data": data.data,
    "convert": convert.convert,
    "inspect": inspect.inspect,
    "check": verify.check,
    "parity": verify.parity,
    "plan": plan.plan,
}
for place, (name, function) in enumerate(_COMMANDS.items()):
    app.command(function, name=name, sort_key=place)


def main() -> None:
    if sys.argv[1:2] in (["train"], ["eval"]) and not {"-h", "--help"} & set(sys.argv):
        restart_with_huge_pages()
    keep_compiled_programs()
    gc.set_threshold(100_000)  # importing and tracing create many long-lived objects
    run(sys.argv[1:])


def run(arguments: Sequence[str]) -> None:
    """Run a command, and turn the ways in which it can fail into a message and an exit status."""
    try:
        with terminal.notes():
            _dispatch(list(arguments))
    except BlockzooError as error:
        terminal.error(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as after `| head`; Python would complain again while it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        terminal.error(f"{error}. Check the path, its permissions and the free space.")
        sys.exit(2)


def _dispatch(arguments: list[str]) -> None:
    if arguments[:1] in (["train"], ["data"], ["plan"]):
        arguments = with_config(arguments)
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    except cyclopts.CycloptsError as error:
        if isinstance(error.__cause__, BlockzooError):
            raise error.__cause__ from None
        if isinstance(error.__cause__, pydantic.ValidationError) and error.argument:
            raise reworded(error.__cause__, error.argument.name) from None
        if isinstance(error, cyclopts.UnknownOptionError):
            refuse_unsupported_mode((error.token.keyword or error.token.value).partition("=")[0])
        raise BlockzooError(f"{error} See --help.") from None
    command(*bound.args, **bound.kwargs)
