"""Rows from wherever they are: files, folders, globs, Hugging Face data sets, or Python."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike, fspath
from os.path import commonpath
from pathlib import Path
from typing import Any

from blockzoo.data.readers import files, hub
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import SourceOptions

log = logging.getLogger(__name__)

Data = str | PathLike[str] | Iterable[Any]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|dataset_infos?)(\..*)?", re.IGNORECASE)


def read_rows(data: Data, options: SourceOptions, *, held_out: bool = False) -> Iterator[Located]:
    """Each row, after the place to name in a message about it. `held_out` prefers a test split to a training one."""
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
    path = Path(name).expanduser()
    if name and path.is_dir():
        if hub.is_saved(path):
            yield from hub.read_saved(path, options, held_out)
            return
        paths = _of_split(name, _files_in(path), path, options.split, held_out)
    elif name and path.exists():
        if options.split:
            raise BlockzooError(f"{name} is one file, and has no split {options.split!r}. Leave the split out.")
        paths = [path]
    elif any(character in name for character in "*?["):
        paths = [found for found in map(Path, sorted(glob.glob(str(path), recursive=True))) if found.is_file()]  # noqa: PTH207
        if not paths:
            raise BlockzooError(f"No file matches {name}. Check the pattern.")
        if options.split:
            paths = _of_split(name, paths, Path(commonpath([found.parent for found in paths])), options.split, held_out)
    elif _HUB_ID.fullmatch(name) and not files.is_known(path):
        yield from hub.read_hub(name, options, held_out)
        return
    else:
        raise BlockzooError(f"There is no data file or folder {name!r}. Check the path.")
    for path in paths:
        yield from files.read_file(path, options)


def _files_in(folder: Path) -> list[Path]:
    """The data files under a folder, but for hidden ones and those of training runs."""
    runs = {record.parents[1] for record in folder.rglob("state/run.json")}
    found = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and runs.isdisjoint(path.parents)
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]
    paths = [path for path in found if files.is_known(path) and not _NOT_DATA.fullmatch(path.name)]
    if not paths:
        raise BlockzooError(f"{folder} holds no data file. Known endings: {', '.join(files.SUFFIXES)}.")
    if skipped := sorted(set(found) - set(paths)):
        log.info("Not read, as they are no data files: %s.", some(skipped))
    return paths


def _of_split(name: str, paths: list[Path], root: Path, split: str | None, held_out: bool) -> list[Path]:
    """If the files' names show splits, only those of one, so that none leaks into another. The rest is "train"."""
    splits: dict[str, list[Path]] = {}
    for path in paths:
        words = re.split(r"[\W_]+", str(path.relative_to(root)).lower())
        own = next((word for word in (split, *hub.SPLITS) if word in words), None)
        splits.setdefault(own or "train", []).append(path)
    return splits[hub.choose_split(name, list(splits), split, held_out)]
