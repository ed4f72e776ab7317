"""Guess what a file holds from its first bytes: its compression, its encoding, and rows saved as text."""

import codecs
import json
import logging
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

from blockzoo.data.readers import headers, json_tables, markdown
from blockzoo.data.rows.formats import Columns, has_format
from blockzoo.errors import BlockzooError

log = logging.getLogger(__name__)

_BETWEEN_ROWS = re.compile(r"(?:[\s,\[\]]|(?:#|//|```).*)*+")  # blanks, an array's marks, comments and code fences
_ROW_START = re.compile(r'(?:^|\[)[ \t]*+(?=\{\s*+")', re.MULTILINE)
_MAX_TRIES = 20  # objects in a document that are examined for being rows
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # must be tried first, since it starts with UTF-16's mark
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def is_gzipped(path: Path) -> bool:
    """Whether the file starts with gzip's magic number. Its name plays no part."""
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def text_encoding(path: Path, file: IO[bytes], requested: str | None) -> str:
    """The encoding that a byte order mark names, else the `requested` one, else UTF-16 or UTF-8.

    UTF-16 without a mark is recognised by its many zero bytes, nearly all at odd offsets or all at even ones.
    Other files with many zero bytes, and ZIP and PDF files, are refused as binary.
    """
    start = file.read(4096)
    if known := next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), requested):
        return known
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(len(start) / 50, 4) or start.startswith((b"PK\x03\x04", b"%PDF")):
        raise BlockzooError(f"{path} is a binary file, not text. Export it as JSON Lines, CSV, Parquet or UTF-8 text.")
    return "utf-8"


def suffix_from_content(path: Path, file: IO[str], columns: Columns) -> str | None:
    """Returns ".json" or ".csv" if the file starts with rows of a known format, and None otherwise.

    Without this check, rows that were saved as .txt would be trained on as prose.
    """
    start = file.read(2**20).lstrip()
    if _is_row(start.removeprefix("[").lstrip(), columns) or _is_only_rows(start, columns):
        log.info("%s holds rows, so it is read as .json.", path)
        return ".json"
    if _is_table(path, start[: headers.SEARCH_CHARACTERS].split("\n"), columns):
        log.info("%s holds rows, so it is read as a table.", path)
        return ".csv"
    if any(_is_row(start[found.end() :], columns) for found in islice(_ROW_START.finditer(start), _MAX_TRIES)):
        log.warning("%s is read as one document, with the JSON in it as text. To read rows, save them as .json.", path)
    return None


def _is_row(text: str, columns: Columns) -> bool:
    """Whether the text starts with a JSON object that is a row."""
    with suppress(ValueError, RecursionError):
        row = json.JSONDecoder().raw_decode(text)[0]
        return isinstance(row, dict) and has_format(row, columns)
    return False


def _is_only_rows(text: str, columns: Columns) -> bool:
    """Whether the text is objects, the first a row or a wrapper of rows, with only comments and fences around them."""
    objects, offset, decoder = [], 0, json.JSONDecoder()
    with suppress(ValueError, RecursionError):  # a row that is broken, or cut off here, is for the reader to judge
        while text.startswith("{", offset := _BETWEEN_ROWS.match(text, offset).end()):  # type: ignore[union-attr]
            value, offset = decoder.raw_decode(text, offset)
            objects.append(value)
    if not objects or text[offset : offset + 1] not in ("", "{"):
        return False
    return has_format(objects[0], columns) or bool(json_tables.keys_with_rows(objects[0], columns))


def _is_table(path: Path, lines: list[str], columns: Columns) -> bool:
    """Whether the lines start with a table's header, or are a Markdown table with at most headings around it."""
    for header in headers.candidates(lines[: headers.SEARCH_LINES], columns):
        if header.line == 1 and header.known > 1:
            return True
        if header.is_markdown and header.known >= min(len(header.names), 2):
            above, below = lines[: header.line - 1], lines[header.line : -1]  # the last may be cut off
            if all(map(markdown.is_frame, above)) and all("|" in line or markdown.is_frame(line) for line in below):
                return True
            log.warning(
                "%s is read as one document, with the table in it as text. To read rows, keep only the table.", path
            )
            break
    return False
