"""Print results to standard output, and everything else to standard error.

Text from files and models is untrusted, so neither Rich markup nor terminal escape codes in it take effect.
"""

import json
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

# Control characters other than tab and newline, Unicode's text-direction controls, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_REMEMBERED = 10_000  # messages; a server runs for long
_SECONDS_BETWEEN_LINES = 20


def plain(text: str) -> str:
    """The text, with each character that a terminal would act on replaced by its backslash escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, end: str = "\n") -> None:
    """Prints a result. Characters that the output's encoding lacks are escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    print(plain(text).encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def emit(record: dict[str, Any]) -> None:
    """Prints a result as one line of JSON."""
    print(json.dumps(record), flush=True)


def note(text: str, end: str = "\n") -> None:
    err.print(plain(text), end=end)


def error(text: str) -> None:
    err.print(Text.assemble(("Error: ", "bold red"), plain(text)))


class _LogHandler(logging.Handler):
    """Prints each message once, since a command may read its data twice. `note` and `error` always print."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) in self._printed:
            return
        if len(self._printed) < _MAX_REMEMBERED:
            self._printed.add(message)
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        err.print(Text.assemble((label, "bold yellow"), plain(message)))


def _report_unless_from_failed_save(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


@contextmanager
def notes() -> Iterator[None]:
    """Inside this context, blockzoo's log messages are printed to standard error."""
    if not err.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # When a save fails, Orbax logs a traceback, and each write that failed or was cut off prints another.
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unless_from_failed_save
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # a write that had not started yet
    # The same full disk stops JAX from caching its programs, which costs only time.
    warnings.filterwarnings("ignore", "Error (writing|reading) persistent compilation cache")
    logger = logging.getLogger("blockzoo")
    handler = _LogHandler()
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


class Bar:
    """Shows progress on standard error: as a bar on a terminal, and otherwise as an occasional line."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        columns = (
            TextColumn("{task.fields[unit]}"),
            MofNCompleteColumn(),
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
        )
        # Rich can redirect standard output to print it above the bar. Allow that only if it is a terminal too, so
        # that piped results do not end up on standard error.
        self._progress = Progress(
            *columns,
            console=err,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=out.is_terminal,
        )
        self._task = self._progress.add_task("", unit=unit)
        self._first: tuple[int, float] | None = None  # the count and the time at the first call of `show`
        self._printed_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def show_stage(self, stage: str, done: int, total: int, status: str) -> None:
        if stage != self._unit:
            self._unit = stage
            self._first = None
        self.show(done, total, status)

    def show(self, done: int, total: int, status: str = "") -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = (done, now)
            self._printed_at = now
        elif done > self._first[0]:
            seconds_each = (now - self._first[1]) / (done - self._first[0])
            status = f"{status}  {timedelta(seconds=round(seconds_each * (total - done)))} left".strip()
        if err.is_terminal:
            self._progress.update(self._task, completed=done, total=total, description=status, unit=self._unit)
            self._progress.start()
        elif now - self._printed_at > _SECONDS_BETWEEN_LINES:
            note(f"{self._unit} {done}/{total}  {status}")
            self._printed_at = now
