"""The characters of a file, however it was saved: gzipped or not, in UTF-8, -16 or -32, with any line ending."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from blockzoo.errors import BlockzooError

Located = tuple[str, object]  # the place to name in a message, and a row

_PIECE = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Tokenizers start a new token at a space between two letters, so text cut there gives the same tokens.
_LAST_WORD_BREAK = re.compile(r"(?s).*[^\W\d_](?= [^\W\d_])")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    with _open_bytes(path) as stream:
        encoding = _encoding(path, stream.read(4096), encoding)
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise BlockzooError(
                f"{path}, line {_first_bad_line(path, encoding)}: the text is not {encoding.upper()}. "
                "Save it as UTF-8, or name its encoding, as in --encoding cp1252 for western Windows."
            ) from None


def pieces(path: Path, encoding: str | None) -> Iterator[str]:
    """A text file in pieces that tokenize as the whole does."""
    pending = ""
    try:
        with open_text(path, encoding) as file:
            while more := file.read(_PIECE):
                if pending:
                    found = _LAST_WORD_BREAK.match(pending)
                    cut = found.end() if found else pending.rfind("\n") + 1 or len(pending)
                    yield pending[:cut]
                    pending = pending[cut:]
                pending += more
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BlockzooError(f"It cannot be unpacked ({error}). Check that it is whole.") from None
    yield pending


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


def _encoding(path: Path, head: bytes, asked: str | None) -> str:
    """A byte order mark beats the flag. Without either, UTF-16 shows by its zero bytes, all odd or all even."""
    if known := next((name for mark, name in _MARKS.items() if head.startswith(mark)), asked):
        return known
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(len(head) / 50, 4) or head.startswith((b"PK\x03\x04", b"%PDF")):
        raise BlockzooError(f"{path} is a binary file, not text. Export it as JSON Lines, CSV, Parquet or UTF-8 text.")
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file:
        while (piece := file.read(_PIECE)) and "\ufffd" not in piece:
            line += piece.count("\n")
    return line + piece.partition("\ufffd")[0].count("\n")
