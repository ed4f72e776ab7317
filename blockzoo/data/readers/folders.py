"""List the data files of a folder or a glob, and name all that are passed over."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

from blockzoo.data.readers import files
from blockzoo.data.readers.skipped import note_unread
from blockzoo.errors import BlockzooError, some

_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|notice)(\..*)?", re.IGNORECASE)
_DATA_SET_INFO = re.compile(r"dataset_infos?(\..*)?", re.IGNORECASE)
# The reasons for passing over a file that the user would expect. The others get a warning.
_HIDDEN, _RUN, _DESCRIPTION = _EXPECTED = "hidden", "output of a training run", "documentation"


def data_files_in(folder: Path) -> list[Path]:
    if _is_run(folder):
        raise BlockzooError(f"{folder} is the output folder of a training run. Name the data files themselves.")
    found: list[Path] = []
    unread: dict[str, list[Path]] = defaultdict(list)

    def note_locked(error: OSError) -> None:
        unread["cannot be listed"].append(Path(error.filename).relative_to(folder))

    for parent, subfolders, names in os.walk(folder, onerror=note_locked):
        for path in [Path(parent, name) for name in (*subfolders, *names)]:
            if reason := _reason_to_pass_over(path):
                unread[reason].append(path.relative_to(folder))
                if path.name in subfolders:
                    subfolders.remove(path.name)  # so that the walk does not enter it
            elif path.is_file():
                found.append(path)
    for reason, paths in sorted(unread.items()):
        note_unread(folder, reason, sorted(paths), is_expected=reason in _EXPECTED)
    if not found:
        rest = sorted(path for paths in unread.values() for path in paths)
        only = f", only {some(rest)}" if rest else ""
        raise BlockzooError(f"{folder} holds no data file{only}. Known endings: {', '.join(files.READERS)}.")
    return sorted(found)


def files_matching(pattern: Path) -> list[Path]:
    matches = list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))  # noqa: PTH207
    paths = [path for path in matches if path.is_file()]
    if not paths:
        raise BlockzooError(f"No file matches {pattern}. Check the pattern.")
    reached = {*paths, *(parent for path in paths for parent in path.parents)}
    note_unread(pattern, "matches that are no files", sorted(set(matches) - reached), is_expected=False)
    return paths


def _reason_to_pass_over(path: Path) -> str | None:
    if path.name.startswith((".", "__MACOSX")):
        return _HIDDEN
    if path.is_dir():
        if path.is_symlink():
            return "links to folders; name them in --data to read them"
        return _RUN if _is_run(path) else None
    if not path.is_file():
        return "broken links, pipes or devices"
    if _DATA_SET_INFO.fullmatch(path.name):
        return _DESCRIPTION
    if _DOCUMENTATION.fullmatch(path.name):
        return "named like documentation; name them in --data to read them" if files.holds_rows(path) else _DESCRIPTION
    return None if files.has_reader(path) else "unknown formats"


def _is_run(folder: Path) -> bool:
    return os.path.exists(folder / "state/run.json")  # noqa: PTH110  # Path.exists raises in a locked folder
