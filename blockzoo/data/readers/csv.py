"""Read rows from CSV and TSV files."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from blockzoo.data.formats import MAX_ROW, TOO_LARGE
from blockzoo.data.readers import guesses
from blockzoo.data.readers.guesses import Header
from blockzoo.data.readers.text import Located, open_text
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions


def read(path: Path, options: SourceOptions, usual_delimiter: str = ",") -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path, options.encoding) as file:
        header = guesses.find_header(path, _lines(file, path), options.column_names, usual_delimiter)
    is_quoted = guesses.quotes_its_cells(path, header, _read_cells(path, options, header, is_quoted=True))
    for place, cells in _read_cells(path, options, header, is_quoted=is_quoted):
        if guesses.is_data_row(cells, header):
            yield place, _row(cells, header, place)


def read_tsv(path: Path, options: SourceOptions) -> Iterator[Located]:
    return read(path, options, usual_delimiter="\t")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    """Yields the file's lines. One that is longer than a row may be is refused before all of it is in memory."""
    number = 0
    while line := file.readline(MAX_ROW + 1):
        number += 1
        if len(line) > MAX_ROW:
            raise BlockzooError(f"{path}, line {number}: {TOO_LARGE}")
        yield "" if line.strip() == guesses.DOS_END_OF_FILE else line


def _read_cells(
    path: Path, options: SourceOptions, header: Header, *, is_quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each row below the header. A quoted cell can span several lines."""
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


def _row(cells: list[str], header: Header, place: str) -> dict[str, str]:
    width = len(header.names)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        raise BlockzooError(
            f"{place}: the row has {len(cells)} cells, and the header {width}. "
            f"Give it a cell for each column, with quotes around any that holds {header.delimiter!r}."
        )
    return {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
