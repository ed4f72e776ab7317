"""Read rows of data from files, folders, globs, Hugging Face data sets, or Python iterables.

`files.READERS` maps a file's suffix to its reader, and `hub` reads data sets. All heuristics are in `guesses`.
"""

import glob
import logging
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike, fspath
from os.path import commonpath
from pathlib import Path
from typing import Any

from blockzoo.data.readers import files, guesses, hub
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import SourceOptions

log = logging.getLogger(__name__)

Data = str | PathLike[str] | Iterable[Any]


def read_rows(data: Data, options: SourceOptions, *, held_out: bool = False) -> Iterator[Located]:
    """Yields each row with its place, such as "a.csv, line 3". `held_out` prefers a test split to a training one."""
    if isinstance(data, Mapping) or not isinstance(data, PathLike | Iterable):
        raise BlockzooError(
            "Data must be a path, a data set's id, or an iterable of rows. Pick one split, or use a list."
        )
    if isinstance(data, str | PathLike):
        yield from _read_named(fspath(data), options, held_out)
    elif is_named(data):
        for name in data:
            yield from _read_named(fspath(name), options, held_out)
    else:
        yield from ((f"row {number}", row) for number, row in enumerate(data, 1))


def is_named(data: object) -> bool:
    """Whether the data is a path or an id, or a list of those."""
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | PathLike) for item in data)
    return isinstance(data, str | PathLike)


def _read_named(name: str, options: SourceOptions, held_out: bool) -> Iterator[Located]:
    """Yields the rows of a folder, a file, a glob or a Hub id. `name` is tried as each, in that order."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if hub.is_saved(path):
            yield from hub.read_saved(path, options, held_out)
            return
        paths = guesses.files_of_split(name, _data_files_in(path), path, options.split, held_out)
    elif name and path.exists():
        if options.split:
            raise BlockzooError(f"{name} is one file, and has no split {options.split!r}. Leave the split out.")
        paths = [path]
    elif any(character in name for character in "*?["):
        paths = [found for found in map(Path, sorted(glob.glob(str(path), recursive=True))) if found.is_file()]  # noqa: PTH207
        if not paths:
            raise BlockzooError(f"No file matches {name}. Check the pattern.")
        if options.split:
            root = Path(commonpath([found.parent for found in paths]))
            paths = guesses.files_of_split(name, paths, root, options.split, held_out)
    elif guesses.could_be_hub_id(name) and not files.has_reader(path):
        yield from hub.read_hub(name, options, held_out)
        return
    else:
        raise BlockzooError(f"There is no data file or folder {name!r}. Check the path.")
    for path in paths:
        yield from files.read_file(path, options)


def _data_files_in(folder: Path) -> list[Path]:
    """The data files under a folder, leaving out hidden files and the output folders of training runs."""
    runs = {run_file.parents[1] for run_file in folder.rglob("state/run.json")}
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and runs.isdisjoint(path.parents)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    paths = [path for path in found if files.has_reader(path) and not guesses.is_documentation(path)]
    if not paths:
        raise BlockzooError(f"{folder} holds no data file. Known endings: {', '.join(files.READERS)}.")
    if skipped := sorted(set(found) - set(paths)):
        log.info("Not read, as they are no data files: %s.", some(skipped))
    return paths
