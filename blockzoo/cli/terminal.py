"""Results go to standard output, and all else to standard error. Text from files and models is never markup."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

# Control characters but tab and newline, the marks that reverse text, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """The text, with everything that a terminal would act on spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def emit(record: dict[str, Any]) -> None:
    print(json.dumps(record), flush=True)


def note(text: str) -> None:
    err.print(plain(text))


def error(text: str) -> None:
    err.print(Text.assemble(("Error: ", "bold red"), plain(text)))


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        err.print(Text.assemble((label, "bold yellow"), plain(record.getMessage())))


def _unless_from_a_failed_save(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


@contextmanager
def notes() -> Iterator[None]:
    """Show what the library logs."""
    if not err.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # When a save fails, Orbax logs a traceback, and each write that was still under way prints another.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_from_a_failed_save
    logger, handler = logging.getLogger("blockzoo"), _Notes()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
