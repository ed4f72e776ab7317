"""Rows from CSV, TSV and Parquet."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from blockzoo.data.messages import plain_name
from blockzoo.data.rows import FORMATS_HINT, MAX_ROW, TOO_LARGE, has_format
from blockzoo.data.sources.text import Located, open_text
from blockzoo.errors import BlockzooError, some
from blockzoo.options import SourceOptions

_LINES_ABOVE_HEADER = 50


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # a space follows each delimiter, and is no part of the next cell


def read_delimited(path: Path, options: SourceOptions, usual_delimiter: str) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    with open_text(path, options.encoding) as file:
        lines = _lines(file, path)
        header = _find_header(lines, path, options, usual_delimiter)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        while True:
            place = f"{path}, line {header.line + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise BlockzooError(f"{place}: {TOO_LARGE}") from None
                raise BlockzooError(
                    f"{place}: the quoting is broken ({error}). Put the cell in quotes, and double each quote inside."
                ) from None
            if cells is None:
                return
            # Joined files repeat their header, and a pasted one ends with a code fence.
            if any(cell.strip() for cell in cells) and _names(cells) not in (header.names, ["```"]):
                yield place, _row(cells, header, place)


def read_parquet(path: Path) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a large row group is read in parts.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256, use_threads=False) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise BlockzooError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from None


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW + 1):
        number += 1
        if len(line) > MAX_ROW:
            raise BlockzooError(f"{path}, line {number}: {TOO_LARGE}")
        yield "" if line.strip() == "\x1a" else line


def _find_header(lines: Iterator[str], path: Path, options: SourceOptions, usual_delimiter: str) -> _Header:
    """The first line that names a known format, under any delimiter. Titles and notes above it are passed over."""
    first = ""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        first = first or line.strip()
        for delimiter in dict.fromkeys([usual_delimiter, *",;\t|"]):
            with suppress(csv.Error):
                names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
                if has_format(names, options.column_names):
                    if twice := {name for name in names if name and names.count(name) > 1}:
                        raise BlockzooError(
                            f"{path}, line {number}: the header has {some(sorted(twice))} twice. Rename one."
                        )
                    is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ") and delimiter != "\t"
                    return _Header(number, delimiter, names, is_spaced)
    if not first:
        raise BlockzooError(f"{path} is empty. Export the data again.")
    raise BlockzooError(
        f"{path}, line 1: no header names a known format; the file starts {first[:80]!r}. {FORMATS_HINT}"
    )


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
