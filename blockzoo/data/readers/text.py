"""Read a plain text file as one document. The JSON and CSV readers open their files through this module too."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from blockzoo.data.rows.formats import Document
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

Located = tuple[str, object]  # a row's place for error messages, such as "a.csv, line 3", and the row

DOS_END_OF_FILE = "\x1a"

_PIECE = 2**16  # characters read at a time
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # must be tried first, since it starts with UTF-16's mark
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read(path: Path, options: SourceOptions) -> Iterator[Located]:
    yield str(path), Document(_pieces(path, options.encoding))


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Opens a file that may be gzipped, in any line ending, and in UTF-8, UTF-16, UTF-32 or the given `encoding`."""
    with _open_bytes(path) as stream:
        encoding = _encoding_of(path, stream, encoding)
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError:
            raise BlockzooError(
                f"{path}, line {_first_bad_line(path, encoding)}: the text is not {encoding.upper()}. "
                "Save it as UTF-8, or name its encoding, as in --encoding cp1252 for western Windows."
            ) from None


def _pieces(path: Path, encoding: str | None) -> Iterator[str]:
    try:
        with open_text(path, encoding) as file:
            while piece := file.read(_PIECE):
                yield piece
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BlockzooError(f"The file cannot be unpacked ({error}). Check that it is whole.") from None


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")


def _encoding_of(path: Path, file: IO[bytes], requested: str | None) -> str:
    """The encoding that a byte order mark names, else the `requested` one, else UTF-8."""
    start = file.read(4096)
    if known := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None):
        return known
    if requested and codecs.lookup(requested).name in ("utf-16", "utf-32"):
        name = codecs.lookup(requested).name
        raise BlockzooError(f"{path} has no byte order mark. Give --encoding {name}-le or {name}-be.")
    if requested:
        return requested
    if start.count(0) > len(start) / 50 or start.startswith((b"PK\x03\x04", b"%PDF")):
        raise BlockzooError(
            f"{path} is a binary file, or UTF-16 without a byte order mark. Export it as JSON Lines, CSV, Parquet or "
            "UTF-8 text, or name its encoding, as in --encoding utf-16-le."
        )
    return "utf-8"


def _first_bad_line(path: Path, encoding: str) -> int:
    """The number of the first line that cannot be decoded."""
    line = 1
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file:
        while (piece := file.read(_PIECE)) and "\ufffd" not in piece:
            line += piece.count("\n")
    return line + piece.partition("\ufffd")[0].count("\n")
