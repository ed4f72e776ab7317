"""The table from file suffix to reader. A new file format is one module with a reader, and one entry here."""

import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from blockzoo.data.readers import bounds, csv, guesses, json, parquet, text
from blockzoo.data.readers.text import Located, open_text
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

Reader = Callable[[Path, SourceOptions], Iterator[Located]]

READERS: dict[str, Reader] = {
    ".jsonl": json.read,
    ".json": json.read,
    ".ndjson": json.read,
    ".csv": csv.read,
    ".tsv": csv.read_tsv,
    ".parquet": parquet.read,
    ".txt": text.read,
    ".md": text.read,
    ".text": text.read,
}


def has_reader(path: Path) -> bool:
    return _suffix(path) in READERS


def holds_rows(path: Path) -> bool:
    """Whether the suffix is that of rows, and not of prose."""
    return READERS.get(_suffix(path), text.read) is not text.read


def read_file(path: Path, options: SourceOptions) -> Iterator[Located]:
    if not path.is_file():
        raise BlockzooError(f"{path} is a pipe or a device. Save the data to a file first.")
    try:
        if guesses.is_gzipped(path):
            bounds.check_gzip(path)
        yield from _choose_reader(path, options)(path, options)
    except (OSError, EOFError, zlib.error) as error:
        raise BlockzooError(f"{path} cannot be read ({error}). Check that it is whole and readable.") from None


def _choose_reader(path: Path, options: SourceOptions) -> Reader:
    """The reader for the file's suffix. If that is unknown or means plain text, the content can overrule it."""
    suffix = _suffix(path)
    if suffix not in READERS or READERS[suffix] is text.read:
        with open_text(path, options.encoding) as file:
            suffix = guesses.suffix_from_content(path, file, options.column_names) or suffix
    if suffix not in READERS:
        raise BlockzooError(f"The format of {path} is unknown. Save it as one of: {', '.join(READERS)}.")
    return READERS[suffix]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
