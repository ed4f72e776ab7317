"""The table from file suffix to reader. A new file format is one module with a reader, and one entry here."""

import logging
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from blockzoo.data.readers import csv, headers, json, parquet, text
from blockzoo.data.readers.text import Located, open_text
from blockzoo.data.rows.formats import Columns
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

log = logging.getLogger(__name__)

Reader = Callable[[Path, SourceOptions], Iterator[Located]]

READERS: dict[str, Reader] = {
    ".jsonl": json.read,
    ".json": json.read,
    ".ndjson": json.read,
    ".csv": csv.read,
    ".tsv": partial(csv.read, usual_delimiter="\t"),
    ".parquet": parquet.read,
    ".txt": text.read,
    ".md": text.read,
    ".text": text.read,
}
_FRAME = re.compile(r"(?:[\s\[]|(?:#|//|```).*)*+")  # blanks, an array's bracket, headings, comments and code fences


def has_reader(path: Path) -> bool:
    return _suffix(path) in READERS


def holds_rows(path: Path) -> bool:
    """Whether the suffix is that of rows, and not of prose."""
    return READERS.get(_suffix(path), text.read) is not text.read


def read_file(path: Path, options: SourceOptions) -> Iterator[Located]:
    if not path.is_file():
        raise BlockzooError(f"{path} is a pipe or a device. Save the data to a file first.")
    try:
        yield from _choose_reader(path, options)(path, options)
    except (OSError, EOFError, zlib.error) as error:
        raise BlockzooError(f"{path} cannot be read ({error}). Check that it is whole and readable.") from None


def _choose_reader(path: Path, options: SourceOptions) -> Reader:
    """The reader for the file's suffix. If that is unknown or means plain text, the content can overrule it."""
    suffix = _suffix(path)
    if suffix not in READERS or READERS[suffix] is text.read:
        with open_text(path, options.encoding) as file:
            suffix = _suffix_from_content(path, file.read(2**20), options.column_names) or suffix
    if suffix not in READERS:
        raise BlockzooError(f"The format of {path} is unknown. Save it as one of: {', '.join(READERS)}.")
    return READERS[suffix]


def _suffix_from_content(path: Path, start: str, columns: Columns) -> str | None:
    """Returns ".json" or ".csv" if the text starts with rows, which must not be trained on as prose."""
    if (offset := json.find_row(start, columns)) is not None and not start[:offset].replace("[", "").strip():
        log.info("%s holds rows, so it is read as .json.", path)
        return ".json"
    lines = start.lstrip()[: headers.SEARCH_CHARACTERS].split("\n")[: headers.SEARCH_LINES]
    for header in headers.candidates(lines, columns):
        if header.is_markdown and header.known >= min(len(header.names), 2):
            _refuse_or_warn(path, "\n".join(lines[: header.line - 1]), "a Markdown table", headers.SAVE_AS_CSV)
            return None
        if header.line == 1 and header.known > 1:
            log.info("%s holds rows, so it is read as a table.", path)
            return ".csv"
    if offset is not None:
        _refuse_or_warn(path, start[:offset], "JSON rows", "Save the rows as a .jsonl file.")
    return None


def _refuse_or_warn(path: Path, above: str, rows: str, fix: str) -> None:
    """Refuses a text file with `rows` that are not read as rows, unless the prose `above` them makes it a document."""
    if _FRAME.fullmatch(above):
        raise BlockzooError(
            f"{path} holds {rows}, which blockzoo does not read from a text file. {fix} "
            "If the file is one document, start it with a line of prose."
        )
    log.warning("%s holds %s, and is read as one document of plain text. Is it data? %s", path, rows, fix)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
