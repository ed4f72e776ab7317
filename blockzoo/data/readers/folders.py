"""List the data files of a folder or a glob, choose those of one split, and name all that are passed over."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from blockzoo.data.readers import files
from blockzoo.data.readers.skipped import note_unread
from blockzoo.errors import BlockzooError, some

log = logging.getLogger(__name__)

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
_SPLITS = ("train", *_HELD_OUT)
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|notice)(\..*)?", re.IGNORECASE)
_DATA_SET_INFO = re.compile(r"dataset_infos?(\..*)?", re.IGNORECASE)
# The reasons for passing over a file that the user would expect. The others get a warning.
_HIDDEN = "hidden"
_RUN = "output of a training run"
_DESCRIPTION = "documentation"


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
        note_unread(folder, reason, sorted(paths), is_expected=reason in (_HIDDEN, _RUN, _DESCRIPTION))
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


def files_of_split(source: str, paths: list[Path], root: Path, requested: str | None, held_out: bool) -> list[Path]:
    """The files of one split, so that test data does not leak into training. A note names all the others.

    A file's split is a word in its path below `root`, as in test/0.csv or chats-test.csv. Without one, it is "train".
    """
    names = [path.relative_to(root) for path in paths]
    named = {name: _split_named_in(name, requested) for name in names}
    splits = {name: split or "train" for name, split in named.items()}
    chosen = choose_split(source, list(dict.fromkeys(splits.values())), requested, held_out)
    others = [name for name in names if splits[name] != chosen]
    read = [name for name in names if splits[name] == chosen]
    unnamed = [name for name in read if not named[name]]
    # Beside files without such a word, the word may be part of a topic, as in dev_tools.jsonl.
    reason = "other splits, by their names; a glob without --split reads every match" if unnamed else "other splits"
    note_unread(source, reason, others, is_expected=not unnamed)
    if unnamed and len(read) > 1:
        level = logging.WARNING if len(unnamed) < len(read) else logging.INFO
        log.log(level, "Read from %s as 'train' (no split in their names): %s.", source, some(unnamed, 100))
    return [root / name for name in read]


def choose_split(source: str, splits: Sequence[str], requested: str | None, held_out: bool) -> str:
    """The `requested` split, else the only one, else "train" or, with `held_out`, a validation or test split."""
    if requested is None and len(splits) == 1:
        return splits[0]
    for split in [requested] if requested else _HELD_OUT if held_out else ["train"]:
        if split in splits:
            log.info("Reading the split %r of %s.", split, source)
            return split
    wanted = repr(requested) if requested else "that is held out" if held_out else "'train'"
    raise BlockzooError(f"{source} has no split {wanted}. Name one that it has: {', '.join(splits) or 'none'}.")


def _split_named_in(name: Path, requested: str | None) -> str | None:
    """The split that a path names. A `requested` word wins, then the file's name, as in train_test_split/test.csv."""
    if requested not in _SPLITS and requested in _words(name):
        return requested
    return next((word for part in name.parts[::-1] for word in (requested, *_SPLITS) if word in _words(part)), None)


def _words(name: Path | str) -> list[str]:
    return re.split(r"[\W_]+", str(name).lower())
