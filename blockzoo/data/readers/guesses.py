"""Every guess that the readers make about data which does not declare its own form.

In order: the compression and encoding of a file, rows saved as .txt, the header, delimiter and quoting of a table,
what surrounds the rows in a JSON file, and what the names of files and splits mean.
"""

import codecs
import csv
import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from blockzoo.data.formats import FORMATS_HINT, Columns, has_format
from blockzoo.data.messages import plain_name
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import ROW_KEYS

log = logging.getLogger(__name__)


# Compression and encoding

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


# Rows saved as .txt


def suffix_from_content(path: Path, file: IO[str], columns: Columns) -> str | None:
    """Returns ".json" or ".csv" if the file starts with rows of a known format, and None otherwise.

    Without this check, rows that were saved as .txt would be trained on as prose.
    """
    start = file.read(2**20).lstrip()
    is_table = any(is_sure for _, is_sure in _header_candidates([start.partition("\n")[0]], columns, ","))
    suffix = ".csv" if is_table else None
    with suppress(ValueError, RecursionError):
        row = json.JSONDecoder().raw_decode(start.removeprefix("[").lstrip())[0]
        if isinstance(row, dict) and has_format(row, columns):
            suffix = ".json"
    if suffix:
        log.info("%s holds rows, so it is read as %s.", path, suffix)
    return suffix


# The header, delimiter and quoting of a table

_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter, and is not part of the next cell


def find_header(path: Path, all_lines: Iterable[str], columns: Columns, usual_delimiter: str) -> Header:
    """The first line that names the columns of a known format, under any delimiter. Titles and notes may be above it.

    A line with two or more known column names is preferred to an earlier line with only one.
    """
    lines = list(islice(all_lines, _HEADER_SEARCH_LINES))
    if not (first := next((line.strip() for line in lines if line.strip()), "")):
        raise BlockzooError(f"{path} is empty. Export the data again.")
    for header, is_sure in sorted(_header_candidates(lines, columns, usual_delimiter), key=lambda pair: not pair[1]):
        # A single known name may be a title, or a cell of data below a header that we do not know. So pass over such
        # a line if an earlier one has the same number of columns.
        above = (_names_in_line(line, header.delimiter) for line in lines[: header.line - 1])
        if is_sure or not any(len(names) == len(header.names) > 1 for names in above):
            if twice := {name for name in header.names if name and header.names.count(name) > 1}:
                raise BlockzooError(
                    f"{path}, line {header.line}: the header has {some(sorted(twice))} twice. Rename one."
                )
            if header.line > 1:
                log.info("The header of %s is on line %d. What stands above it is not read.", path, header.line)
            return header
    raise BlockzooError(
        f"{path}, line 1: no header names a known format; the file starts {first[:80]!r}. {FORMATS_HINT}"
    )


def quotes_its_cells(path: Path, header: Header, rows_read_with_quotes: Iterator[object]) -> bool:
    """Whether quotation marks enclose cells, or are ordinary text.

    Only tab-separated files are in doubt. One counts as quoted if the whole of it can be read that way.
    """
    if header.delimiter != "\t":
        return True
    try:
        deque(rows_read_with_quotes, maxlen=0)
    except BlockzooError:
        log.info("%s does not quote its cells, so quotation marks are read as text.", path)
        return False
    return True


def is_data_row(cells: list[str], header: Header) -> bool:
    """False for a blank line, the repeated header of concatenated files, and the code fence after a pasted table."""
    return any(cell.strip() for cell in cells) and _names_in_cells(cells) not in (header.names, ["```"])


def _header_candidates(lines: list[str], columns: Columns, usual_delimiter: str) -> Iterator[tuple[Header, bool]]:
    """Yields each line and delimiter that could be the header, and whether it has at least two known column names."""
    known = {*ROW_KEYS, *map(plain_name, columns.values())}
    for number, line in enumerate(lines, 1):
        for delimiter in dict.fromkeys([usual_delimiter, *_DELIMITERS]):
            if has_format(names := _names_in_line(line, delimiter), columns):
                is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ") and delimiter != "\t"
                yield Header(number, delimiter, names, is_spaced), len(known.intersection(names)) > 1


def _names_in_line(line: str, delimiter: str) -> list[str]:
    try:
        return _names_in_cells(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    except csv.Error:
        return []


def _names_in_cells(cells: list[str]) -> list[str]:
    names = list(map(plain_name, cells))
    while names and not names[-1]:  # spreadsheets leave empty columns at the end
        names.pop()
    return names


# What surrounds the rows in a JSON file

DOS_END_OF_FILE = "\x1a"  # skipped in tables too
JSON_BLANKS = re.compile(rf"[\s\ufeff{DOS_END_OF_FILE}]*")  # concatenated files leave byte order marks between rows
JSON_COMMENT_STARTS = "`/#"  # between rows, one of these starts a code fence or a comment, which ends with its line


def wrapped_rows(value: object, columns: Columns) -> list | None:
    """The rows inside an object such as {"version": 1, "data": [...]}, or None if `value` is no such wrapper."""
    if not isinstance(value, dict) or has_format(value, columns):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and has_format(lists[0][0], columns) else None


# The names of files and splits

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\..*)?", re.IGNORECASE)
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference


def could_be_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def is_documentation(path: Path) -> bool:
    """Whether a file in a data folder describes the data, as README.md and dataset_info.json do."""
    return _DOCUMENTATION.fullmatch(path.name) is not None


def files_of_split(name: str, paths: list[Path], root: Path, split: str | None, held_out: bool) -> list[Path]:
    """The files of one split, so that test data does not leak into training.

    A file's split is a word in its path below `root`, as in test/0.csv or chats-test.csv. Without one, it is "train".
    """
    splits: dict[str, list[Path]] = {}
    for path in paths:
        words = re.split(r"[\W_]+", str(path.relative_to(root)).lower())
        named = next((word for word in (split, "train", *_HELD_OUT_SPLITS) if word in words), None)
        splits.setdefault(named or "train", []).append(path)
    return splits[choose_split(name, list(splits), split, held_out)]


def choose_split(name: str, splits: Sequence[str], requested: str | None, held_out: bool) -> str:
    """The `requested` split, else the only one, else "train" or, with `held_out`, a validation or test split."""
    if requested is None and len(splits) == 1:
        return splits[0]
    for split in [requested] if requested else _HELD_OUT_SPLITS if held_out else ["train"]:
        if split in splits:
            log.info("Reading the split %r of %s.", split, name)
            return split
    wanted = repr(requested) if requested else "that is held out" if held_out else "'train'"
    raise BlockzooError(f"{name} has no split {wanted}. Name one that it has: {', '.join(splits) or 'none'}.")
