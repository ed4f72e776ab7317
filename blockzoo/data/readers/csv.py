"""Read rows from tables in text files: CSV and TSV."""

import csv
import logging
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from blockzoo.data.readers import headers
from blockzoo.data.readers.headers import Header
from blockzoo.data.readers.skipped import Gap, Skipped
from blockzoo.data.readers.text import DOS_END_OF_FILE, Located, open_text
from blockzoo.data.rows.cells import plain_name
from blockzoo.data.rows.limits import MAX_ROW, TOO_LARGE
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

log = logging.getLogger(__name__)

MAX_DELIMITERS = 2**21  # in one row; a cell takes far more memory than its characters
_SAMPLE = 2**16  # characters of a cell that are examined for rows
_ABOVE_HEADER = "{count} line{s} skipped for standing above the header"
_REPEATED_HEADER = "{count} line{s} skipped for repeating the header"
_FENCE = "{count} code fence{s} skipped"
_UNNAMED = "{count} cell{s} skipped for having no column name"
_SWALLOWED = (
    "the lines inside {count} quoted cell{s} look like rows, and are read as text. "
    "If the opening quote is a stray one, put its cell in quotes, and double the quote inside"
)


def read(path: Path, options: SourceOptions, usual_delimiter: str = ",") -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path, options.encoding) as file:
        header = headers.find_header(path, file, options.column_names, usual_delimiter)
    is_quoted = _quotes_its_cells(path, options, header)
    with open_text(path, options.encoding) as file, Skipped(path) as skipped:
        lines = _Lines(file, path, header.delimiter)
        for number, text in islice(lines.numbered(), header.line - 1):
            if text.strip():
                skipped.add(_ABOVE_HEADER, number, text)
        for line, cells in _read_cells(path, lines, header, is_quoted=is_quoted):
            if _is_row(cells, header, line, skipped):
                lines.gap.close()
                place = f"{path}, line {line}"
                _check_width(cells, header, place)
                yield place, _row(cells, header, line, skipped)


class _Lines:
    """A file's lines. A row can span several, and is refused if it is too large before all of it is in memory."""

    def __init__(self, file: IO[str], path: Path, delimiter: str) -> None:
        self._file = file
        self._path = path
        self._delimiter = delimiter
        self.gap = Gap(path)  # whoever finds a row closes it
        self.number = 0  # of the last line that was read
        self.start_row()

    def start_row(self) -> None:
        self.row_start = self.number + 1
        self._characters = 0
        self._delimiters = 0

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_ROW + 1 - self._characters):
            self.number += 1
            self.gap.widen(self.number == self.row_start, len(line), self.number)  # a quoted cell's lines are no gap
            self._characters += len(line)
            self._delimiters += line.count(self._delimiter)
            if self._characters > MAX_ROW:
                raise self._refusal(TOO_LARGE)
            if self._delimiters > MAX_DELIMITERS:
                raise self._refusal(f"The row has more than the limit of {MAX_DELIMITERS:,} delimiters. Split it.")
            yield "" if line.strip() == DOS_END_OF_FILE else line

    def numbered(self) -> Iterator[tuple[int, str]]:
        """Yields each line with its number, and counts it as a row of its own."""
        for line in self:
            self.start_row()
            yield self.number, line

    def _refusal(self, fault: str) -> BlockzooError:
        hint = " It spans several lines, so look for a stray quote too." if self.number > self.row_start else ""
        return BlockzooError(f"{self._path}, line {self.row_start}: {fault}{hint}")


def _quotes_its_cells(path: Path, options: SourceOptions, header: Header) -> bool:
    """Whether quotation marks enclose cells, or are ordinary text.

    Only tab-separated files are in doubt. One counts as quoted if the whole of it can be read that way.
    """
    if header.delimiter != "\t":
        return True
    with open_text(path, options.encoding) as file:
        lines = _Lines(file, path, "\t")
        try:
            for _, cells in _read_cells(path, lines, header, is_quoted=True):
                if not _is_blank(cells):
                    lines.gap.close()
        except BlockzooError:
            log.info("%s does not quote its cells, so quotation marks are read as text.", path)
            return False
    return True


def _read_cells(path: Path, lines: _Lines, header: Header, *, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line's number and the cells of each row below the header."""
    deque(islice(lines.numbered(), header.line - lines.number), maxlen=0)
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
    )
    try:
        for cells in reader:
            yield lines.row_start, cells
            lines.start_row()
    except csv.Error as error:
        raise BlockzooError(
            f"{path}, line {lines.row_start}: the quoting is broken ({error}). "
            "Put the cell in quotes, and double each quote inside."
        ) from None


def _is_row(cells: list[str], header: Header, line: int, skipped: Skipped) -> bool:
    """Whether the cells are data, and not a blank line, a repeated header or the code fence after a pasted table."""
    text = "".join(cells).strip()
    if not text:
        return False
    if text == cells[0].strip() == "```":
        skipped.add(_FENCE, line, text)
        return False
    width = len(header.names)
    could_be_header = len(text) <= headers.SEARCH_CHARACTERS and len(cells) >= width and _is_blank(cells[width:])
    if could_be_header and all(plain_name(cell) == name for cell, name in zip(cells, header.names, strict=False)):
        skipped.add(_REPEATED_HEADER, line, header.delimiter.join(cells))
        return False
    return True


def _check_width(cells: list[str], header: Header, place: str) -> None:
    width = len(header.names)
    if len(cells) < width or not _is_blank(cells[width:]):
        fix = f"with quotes around any that holds {header.delimiter!r}"
        if any("\n" in cell for cell in cells):
            fix += ". It spans several lines, so look for a stray quote too"
        raise BlockzooError(
            f"{place}: the row has {len(cells)} cells, and the header {width}. Give it a cell for each column, {fix}."
        )


def _row(cells: list[str], header: Header, line: int, skipped: Skipped) -> dict[str, str]:
    row = {}
    for column, (name, cell) in enumerate(zip(header.names, cells, strict=False)):
        if "\n" in cell and _looks_like_rows(cell, header.delimiter, column, len(cells)):
            skipped.add(_SWALLOWED, line, cell)
        if name:
            row[name] = cell
        elif cell.strip():
            skipped.add(_UNNAMED, line, cell)
    return row


def _looks_like_rows(cell: str, delimiter: str, column: int, width: int) -> bool:
    """Whether a quoted cell of several lines could be the rows between two stray quotes. No parser can tell for sure.

    Its first line would then hold the rest of a row, its last line the start of one, and most others a whole one.
    """
    first, _, rest = cell.partition("\n")
    middle, _, last = rest.rpartition("\n")
    if first.count(delimiter) < width - 1 - column or last.count(delimiter) != column:
        return False
    are_whole = [line.count(delimiter) == width - 1 for line in middle[:_SAMPLE].split("\n") if line.strip()]
    return 2 * sum(are_whole) >= len(are_whole)


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()
