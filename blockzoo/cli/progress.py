"""Show progress on standard error: as a bar on a terminal, and otherwise as an occasional line."""

import time
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from blockzoo.cli import terminal

_SECONDS_BETWEEN_LINES = 20


class Bar:
    def __init__(self, unit: str) -> None:
        self._unit = unit
        columns = TextColumn(unit), MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
        # Rich can redirect standard output to print it above the bar. Allow that only if it is a terminal too, so
        # that piped results do not end up on standard error.
        self._progress = Progress(
            *columns,
            console=terminal.err,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=terminal.out.is_terminal,
        )
        self._task = self._progress.add_task("")
        self._first: tuple[int, float] | None = None  # the count and the time at the first call of `show`
        self._printed_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def show(self, done: int, total: int, status: str = "") -> None:
        now = time.monotonic()
        if self._first is None:
            self._first = (done, now)
            self._printed_at = now
        elif done > self._first[0]:
            seconds_each = (now - self._first[1]) / (done - self._first[0])
            status = f"{status}  {timedelta(seconds=round(seconds_each * (total - done)))} left".strip()
        if terminal.err.is_terminal:
            self._progress.update(self._task, completed=done, total=total, description=status)
            self._progress.start()
        elif now - self._printed_at > _SECONDS_BETWEEN_LINES:
            terminal.note(f"{self._unit} {done}/{total}  {status}")
            self._printed_at = now
