"""Split the lines of a Markdown table into cells. `csv` turns them into rows, as it does for any table."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from blockzoo.data.readers.skipped import Skipped
from blockzoo.data.rows.cells import plain_name
from blockzoo.errors import BlockzooError

_PIPE = re.compile(r"(?<!\\)\|")
_RULE_CELL = re.compile(r":?-+:?")
_OUTSIDE = "{count} line{s} skipped for standing outside the Markdown table"
REPEATED_HEADER = "{count} line{s} skipped for repeating the header"


def starts_table(line: str, next_line: str) -> bool:
    """Whether the line is the header of a table: it has a rule below it, or a pipe at each end."""
    line = line.strip()
    return "|" in line and (_is_rule(next_line) or line[0] == line[-1] == "|")


def names_in(line: str) -> list[str]:
    return [plain_name(cell.strip("*`")) for cell in _cells_in(line)]


def is_frame(line: str) -> bool:
    """Whether the line is blank, a heading or a code fence. A table with only those around it is no document."""
    return not line.strip() or line.lstrip().startswith(("#", "```"))


def read_cells(path: Path, lines: Iterable[tuple[int, str]], skipped: Skipped) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row. `lines` are numbered, and start with the header."""
    lines = iter(lines)
    header = next(lines)[1].strip()
    names = names_in(header)
    above = "header"  # what the line above was: "header", "row", "first row" after a gap, or "gap"
    for number, line in lines:
        line = line.strip()
        if above == "header" and _is_rule(line):
            above = "row"
        elif above == "first row" and _is_rule(line):
            raise BlockzooError(f"{path}, line {number - 1}: a table with other columns starts. Give it its own file.")
        elif line and len(line) <= 8 * len(header) and names_in(line) == names:
            skipped.add(REPEATED_HEADER, number, line)
            above = "header"
        # Prose may hold a pipe too. So only outer pipes can carry a table on after a gap.
        elif line.startswith("|") or (above != "gap" and _PIPE.search(line)):
            yield number, _cells_in(line)
            above = "first row" if above == "gap" else "row"
        else:
            if line:
                skipped.add(_OUTSIDE, number, line)
            above = "gap"


def _cells_in(line: str) -> list[str]:
    cells = _PIPE.split(line.strip().removeprefix("|"))
    if not cells[-1]:
        cells.pop()
    return [cell.strip().replace("\\|", "|") for cell in cells]


def _is_rule(line: str) -> bool:
    return "|" in line and "-" in line and all(map(_RULE_CELL.fullmatch, _cells_in(line)))
