"""Read rows from files, or take them from Python."""

import json
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from blockzoo.data.rows import Document
from blockzoo.errors import BlockzooError

Data = str | PathLike[str] | Iterable[Any]

_PIECE = 2**16
# Tokenizers start a new token at a space between two letters, so text cut there gives the same tokens.
_LAST_WORD_BREAK = re.compile(r"(?s).*[^\W\d_](?= [^\W\d_])")


def read_rows(data: Data) -> Iterator[tuple[str, object]]:
    """Each row, after the place to name in a message about it."""
    for number, item in enumerate([data] if isinstance(data, str | PathLike) else data, 1):
        if isinstance(item, str | PathLike):
            yield from _read_file(Path(item).expanduser())
        else:
            yield f"row {number}", item


def _read_file(path: Path) -> Iterator[tuple[str, object]]:
    if not path.is_file():
        raise BlockzooError(f"There is no data file {path}. Check the path.")
    if path.suffix in (".txt", ".md"):
        yield str(path), Document(_pieces(path))
    elif path.suffix == ".jsonl":
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        yield f"{path}, line {number}", json.loads(line)
                except ValueError as error:
                    raise BlockzooError(f"{path}, line {number}: not JSON ({error}). Mend the line.") from None
    else:
        raise BlockzooError(f"The format of {path} is unknown. Use a .jsonl or .txt file.")


def _pieces(path: Path) -> Iterator[str]:
    pending = ""
    with path.open(encoding="utf-8-sig") as file:
        while more := file.read(_PIECE):
            if pending:
                found = _LAST_WORD_BREAK.match(pending)
                cut = found.end() if found else pending.rfind("\n") + 1 or len(pending)
                yield pending[:cut]
                pending = pending[cut:]
            pending += more
    yield pending
