"""One file, read by what it holds."""

import json
import logging
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from blockzoo.data.formats import Document, has_format
from blockzoo.data.readers import csv, parquet
from blockzoo.data.readers import json as json_reader
from blockzoo.data.readers.text import Located, open_text, pieces
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

log = logging.getLogger(__name__)

_JSON, _TABLE, _TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".txt", ".md", ".text")
SUFFIXES = (*_JSON, *_TABLE, ".parquet", *_TEXT)


def is_known(path: Path) -> bool:
    return _suffix(path) in SUFFIXES


def read_file(path: Path, options: SourceOptions) -> Iterator[Located]:
    if not path.is_file():
        raise BlockzooError(f"{path} is a pipe or a device. Save the data to a file first.")
    try:
        suffix = _suffix(path)
        if suffix not in (*_JSON, *_TABLE, ".parquet"):
            suffix = _by_content(path, options) or suffix
        if suffix in _JSON:
            yield from json_reader.read(path, options)
        elif suffix in _TABLE:
            yield from csv.read_delimited(path, options, "\t" if suffix == ".tsv" else ",")
        elif suffix == ".parquet":
            yield from parquet.read_parquet(path)
        elif suffix in _TEXT:
            yield str(path), Document(pieces(path, options.encoding))
        else:
            raise BlockzooError(f"The format of {path} is unknown. Save it as one of: {', '.join(SUFFIXES)}.")
    except (OSError, EOFError, zlib.error) as error:
        raise BlockzooError(f"{path} cannot be read ({error}). Check that it is whole and readable.") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _by_content(path: Path, options: SourceOptions) -> str | None:
    """Rows that were saved as .txt must not be learned as prose."""
    with open_text(path, options.encoding) as file:
        head = file.read(2**20).lstrip()
    suffix = ".csv" if csv.is_header(head.partition("\n")[0], options.column_names) else None
    with suppress(ValueError, RecursionError):
        row = json.JSONDecoder().raw_decode(head.removeprefix("[").lstrip())[0]
        if isinstance(row, dict) and has_format(row, options.column_names):
            suffix = ".json"
    if suffix:
        log.info("%s holds rows, so it is read as %s.", path, suffix)
    return suffix
