"""Rows from CSV, TSV and Parquet."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from blockzoo.data.formats import FORMATS_HINT, MAX_ROW, TOO_LARGE, Columns, has_format
from blockzoo.data.messages import plain_name
from blockzoo.data.readers.text import Located, open_text
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import ROW_KEYS, SourceOptions

log = logging.getLogger(__name__)

_LINES_ABOVE_HEADER = 50


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter, and is no part of the next cell


def read_delimited(path: Path, options: SourceOptions, usual_delimiter: str) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    header = _find_header(path, options, usual_delimiter)
    if header.line > 1:
        log.info("The header of %s is on line %d. What stands above it is not read.", path, header.line)
    is_quoted = header.delimiter != "\t" or _parses_with_quotes(path, options, header)
    if not is_quoted:
        log.info("%s does not quote its cells, so quotation marks are read as text.", path)
    for place, cells in _records(path, options, header, is_quoted=is_quoted):
        # Joined files repeat their header, and a pasted one ends with a code fence.
        if any(cell.strip() for cell in cells) and _names(cells) not in (header.names, ["```"]):
            yield place, _row(cells, header, place)


def is_header(line: str, columns: Columns) -> bool:
    """Whether a line surely names the columns of a known format."""
    return any(is_sure for _, is_sure in _candidates([line], columns, ","))


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW + 1):
        number += 1
        if len(line) > MAX_ROW:
            raise BlockzooError(f"{path}, line {number}: {TOO_LARGE}")
        yield "" if line.strip() == "\x1a" else line


def _records(
    path: Path, options: SourceOptions, header: _Header, *, is_quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    with open_text(path, options.encoding) as file:
        reader = csv.reader(
            islice(_lines(file, path), header.line, None),
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        line = header.line + 1
        try:
            for cells in reader:
                yield f"{path}, line {line}", cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            fault = f"the quoting is broken ({error}). Put the cell in quotes, and double each quote inside."
            raise BlockzooError(f"{path}, line {line}: {TOO_LARGE if 'field limit' in str(error) else fault}") from None


def _parses_with_quotes(path: Path, options: SourceOptions, header: _Header) -> bool:
    try:
        deque(_records(path, options, header, is_quoted=True), maxlen=0)
    except BlockzooError:
        return False
    return True


def _find_header(path: Path, options: SourceOptions, usual_delimiter: str) -> _Header:
    """The first line that names a known format, under any delimiter. Titles and notes may stand above it."""
    with open_text(path, options.encoding) as file:
        lines = list(islice(_lines(file, path), _LINES_ABOVE_HEADER))
    if not (first := next((line.strip() for line in lines if line.strip()), "")):
        raise BlockzooError(f"{path} is empty. Export the data again.")
    for header, is_sure in sorted(
        _candidates(lines, options.column_names, usual_delimiter), key=lambda pair: not pair[1]
    ):
        # One known word may be a title, or a cell of data under a header that is not known.
        above = (_split(line, header.delimiter) for line in lines[: header.line - 1])
        if is_sure or not any(len(names) == len(header.names) > 1 for names in above):
            if twice := {name for name in header.names if name and header.names.count(name) > 1}:
                raise BlockzooError(
                    f"{path}, line {header.line}: the header has {some(sorted(twice))} twice. Rename one."
                )
            return header
    raise BlockzooError(
        f"{path}, line 1: no header names a known format; the file starts {first[:80]!r}. {FORMATS_HINT}"
    )


def _candidates(lines: list[str], columns: Columns, usual_delimiter: str) -> Iterator[tuple[_Header, bool]]:
    """Each reading of a line as a header, and whether it has two known names."""
    known = {*ROW_KEYS, *map(plain_name, columns.values())}
    for number, line in enumerate(lines, 1):
        for delimiter in dict.fromkeys([usual_delimiter, *",;\t|"]):
            if has_format(names := _split(line, delimiter), columns):
                is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ") and delimiter != "\t"
                yield _Header(number, delimiter, names, is_spaced), len(known.intersection(names)) > 1


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    except csv.Error:
        return []


def _names(cells: list[str]) -> list[str]:
    names = list(map(plain_name, cells))
    while names and not names[-1]:  # spreadsheets leave empty columns at the end
        names.pop()
    return names


def _row(cells: list[str], header: _Header, place: str) -> dict[str, str]:
    width = len(header.names)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise BlockzooError(
            f"{place}: the row has {len(cells)} cells, and the header {width}. "
            f"Give it a cell for each column, with quotes around any that holds {header.delimiter!r}."
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
