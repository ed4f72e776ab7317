"""Find the header of a table in a text file, and with it the delimiter."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from blockzoo.data.rows.cells import plain_name
from blockzoo.data.rows.formats import FORMATS_HINT, Columns, has_format
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import ROW_KEYS

SEARCH_LINES = 50
SEARCH_CHARACTERS = 2**18
SAVE_AS_CSV = "Save the table as CSV or JSON Lines."
_DELIMITERS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"[\s|:]*+-[\s|:-]*+")


class Header(NamedTuple):
    line: int  # counted from 1
    delimiter: str
    names: list[str]
    known: int  # how many of the names belong to a format
    is_spaced: bool = False  # a space follows each delimiter, and is not part of the next cell
    is_markdown: bool = False  # recognised only to be refused


def find_header(path: Path, file: IO[str], columns: Columns, usual_delimiter: str) -> Header:
    """The first line that names the columns of a known format, under any delimiter. Titles and notes may be above it.

    A line with two or more known column names is preferred to an earlier line with only one.
    """
    start = file.read(SEARCH_CHARACTERS)
    is_cut = len(start) == SEARCH_CHARACTERS
    if not start.strip() and not is_cut:
        raise BlockzooError(f"{path} is empty. Export the data again.")
    lines = start.split("\n")[: -1 if is_cut else None][:SEARCH_LINES]
    for header in sorted(candidates(lines, columns, usual_delimiter), key=lambda header: header.known < 2):
        # A single known name may be a title, or a cell of data below a header that we do not know. So pass over such
        # a line if an earlier one has the same number of columns.
        above = (_names_in_line(line, header) for line in lines[: header.line - 1])
        if header.known > 1 or not any(len(names) == len(header.names) > 1 for names in above):
            if header.is_markdown:
                raise BlockzooError(f"{path} holds a Markdown table, which blockzoo does not read. {SAVE_AS_CSV}")
            if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
                raise BlockzooError(
                    f"{path}, line {header.line}: the header has {some(sorted(twice))} twice. Rename one."
                )
            return header
    first = start.lstrip()[:80].partition("\n")[0].rstrip()
    raise BlockzooError(
        f"{path}, line 1: no header names a known format, within the limit of {SEARCH_LINES} lines and "
        f"{SEARCH_CHARACTERS:,} characters; the file starts {first!r}. {FORMATS_HINT}"
    )


def candidates(lines: list[str], columns: Columns, usual_delimiter: str = ",") -> Iterator[Header]:
    """Yields each line and delimiter that could be the header."""
    known = {*ROW_KEYS, *map(plain_name, columns.values())}
    for number, (line, next_line) in enumerate(zip(lines, [*lines[1:], ""], strict=False), 1):
        for delimiter in dict.fromkeys([usual_delimiter, *_DELIMITERS]):
            is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ") and delimiter != "\t"
            is_markdown = delimiter == "|" and _starts_markdown_table(line, next_line)
            header = Header(number, delimiter, [], 0, is_spaced, is_markdown)
            if has_format(names := _names_in_line(line, header), columns):
                yield header._replace(names=names, known=len(known.intersection(names)))


def _starts_markdown_table(line: str, next_line: str) -> bool:
    """Whether the line has a pipe at each end, or a rule below it."""
    has_rule = "|" in next_line and _MARKDOWN_RULE.fullmatch(next_line) is not None
    return "|" in line and (has_rule or line.strip()[0] == line.strip()[-1] == "|")


def _names_in_line(line: str, header: Header) -> list[str]:
    """The column names that the line would give, if it were split as `header` is."""
    if header.is_markdown:
        return [plain_name(cell.strip(" *`")) for cell in line.strip().strip("|").split("|")]
    try:
        names = list(map(plain_name, next(csv.reader([line], delimiter=header.delimiter, skipinitialspace=True), [])))
    except csv.Error:
        return []
    while names and not names[-1]:  # spreadsheets leave empty columns at the end
        names.pop()
    return names
