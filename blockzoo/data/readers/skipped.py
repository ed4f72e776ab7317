"""Tell the user what the readers leave out. Whatever a file holds reaches the rows, is noted here, or is refused."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from blockzoo.errors import BlockzooError, some

log = logging.getLogger(__name__)

MAX_GAP_LINES = 2**20  # a spreadsheet can export this many empty rows
MAX_GAP_CHARACTERS = 2**26
_NAMES_IN_A_NOTE = 100


def note_unread(source: object, reason: str, names: Sequence[object], *, is_expected: bool = True) -> None:
    """Names the files or splits of `source` that are not read. It is a warning if they may be meant as data."""
    if names:
        level = logging.INFO if is_expected else logging.WARNING
        log.log(level, "Not read from %s (%s): %s.", source, reason, some(names, _NAMES_IN_A_NOTE))


class Skipped:
    """Counts what is left out of one file. It logs a note for each kind when the reading ends, or is stopped early."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts: Counter[str] = Counter()
        self._first_at: dict[str, str] = {}

    def add(self, kind: str, line: int, sample: str) -> None:
        """Counts one case. `kind` is the note, with a count and a plural, as in "{count} line{s} skipped"."""
        self._counts[kind] += 1
        if kind not in self._first_at:
            self._first_at[kind] = f"line {line}, {sample.strip()[:60]!r}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised in (None, GeneratorExit):
            for kind, count in self._counts.items():
                note = kind.format(count=count, s="s" * (count > 1))
                log.warning("%s: %s (first: %s).", self._path, note, self._first_at[kind])


class Gap:
    """Limits the blank lines and comments between two rows, so that a small gzipped file cannot take hours."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = self._characters = 0

    def widen(self, lines: int, characters: int, line: int) -> None:
        self._lines += lines
        self._characters += characters
        if self._lines > MAX_GAP_LINES or self._characters > MAX_GAP_CHARACTERS:
            raise BlockzooError(
                f"{self._path}, line {line}: no row has come within the limit of {MAX_GAP_LINES:,} lines or "
                f"{MAX_GAP_CHARACTERS:,} characters. Remove the blank lines and comments."
            )

    def close(self) -> None:
        self._lines = self._characters = 0
