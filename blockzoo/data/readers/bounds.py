"""Limits that keep a small file from taking hours: on what stands between rows, and on how far a file unpacks."""

import gzip
import zlib
from contextlib import suppress
from pathlib import Path

from blockzoo.errors import BlockzooError

MAX_GAP_LINES = 2**20  # a spreadsheet can export this many empty rows
MAX_GAP_CHARACTERS = 2**26

MAX_RATIO = 200  # text packs to about a quarter, and rows with a long common part to a fiftieth
STRETCH = 2**25  # unpacked bytes over which the ratio is taken
MAX_REPETITION = 4 * STRETCH  # unpacked bytes, however short the rows are
LONG_ROW = 2**20  # bytes
MAX_PARQUET_RATIO = 2000  # for shorter rows. Parquet stores a document once, however many rows ask about it
CHECKED = 2**24  # packed bytes that are checked before the first row; all of a large file would hold up a stream
_LONG_LINE = 2**16  # bytes; gzip looks back half as far, so it packs such a line well only if the line repeats itself
_SHORT_LINE = 8  # bytes; no JSON row is this short
TOO_PACKED = "It unpacks to more than the limit of {:,} times its size, so it is mostly repetition."


class Gap:
    """Measures what a reader has passed over since the last row, such as blank lines and comments."""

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


def check_gzip(path: Path) -> None:
    """Refuses a file that unpacks to too much repetition, before any of it is tokenized."""
    repetition = 0
    # Damage is left to the reader, which may stop before it.
    with path.open("rb") as packed, gzip.open(packed) as file, suppress(EOFError, gzip.BadGzipFile, zlib.error):
        while (start := packed.tell()) < CHECKED and len(stretch := file.read(STRETCH)) == STRETCH:
            if (packed.tell() - start) * MAX_RATIO < STRETCH:
                repetition += STRETCH
                are_ordinary = _SHORT_LINE < STRETCH / (stretch.count(b"\n") + 1) < _LONG_LINE
                if not are_ordinary or repetition >= MAX_REPETITION:
                    fault = TOO_PACKED.format(MAX_RATIO)
                    raise BlockzooError(f"{path}: {fault} If that is meant, unpack it with gunzip first.")
