"""Read rows of data from files, folders, globs, Hugging Face data sets, or Python iterables.

`files.READERS` maps a file's suffix to its reader, `hub` reads data sets, and `arrow` reads what Python passes.
Whatever they leave out is reported through `skipped`.
"""

from collections.abc import Iterable, Iterator
from os import PathLike, fspath
from os.path import commonpath
from pathlib import Path
from typing import Any

from blockzoo.data.readers import arrow, files, folders, hub
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

Data = str | PathLike[str] | Iterable[Any]


def read_rows(data: Data, options: SourceOptions, *, held_out: bool = False) -> Iterator[Located]:
    """Yields each row with its place, such as "a.csv, line 3". `held_out` prefers a test split to a training one."""
    if names := names_of(data):
        for name in names:
            yield from _read_named(name, options, held_out)
    else:
        yield from ((f"row {number}", row) for number, row in enumerate(arrow.rows_of(data), 1))


def is_named(data: object) -> bool:
    """Whether the data is a path or an id, or a list of those."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | PathLike) for item in data)
    return isinstance(data, str | PathLike)


def names_of(data: Data) -> list[str]:
    """The paths or ids that the data is named by. Rows from Python have none."""
    if isinstance(data, str | PathLike):
        return [fspath(data)]
    return [fspath(name) for name in data] if is_named(data) else []


def hub_ids(data: Data) -> tuple[str, ...]:
    """The names of the data sets that are read from the Hub."""
    return tuple(filter(_is_hub_id, names_of(data)))


def _is_hub_id(name: str) -> bool:
    path = Path(name).expanduser()
    return bool(hub.ID.fullmatch(name)) and not path.exists() and not files.has_reader(path)


def _read_named(name: str, options: SourceOptions, held_out: bool) -> Iterator[Located]:
    """Yields the rows of a folder, a file, a glob or a Hub id. `name` is tried as each, in that order."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if hub.is_saved(path):
            yield from hub.read_saved(path, options, held_out)
            return
        paths = folders.files_of_split(name, folders.data_files_in(path), path, options.split, held_out)
    elif name and path.exists():
        if options.split:
            raise BlockzooError(f"{name} is one file, and has no split {options.split!r}. Leave the split out.")
        paths = [path]
    elif any(character in name for character in "*?["):
        paths = folders.files_matching(path)
        if options.split:
            root = Path(commonpath([found.parent for found in paths]))
            paths = folders.files_of_split(name, paths, root, options.split, held_out)
    elif _is_hub_id(name):
        yield from hub.read_hub(name, options, held_out)
        return
    else:
        raise BlockzooError(f"There is no data file or folder {name!r}. Check the path.")
    for path in paths:
        yield from files.read_file(path, options)
