"""Tell from their names which files form a split, and choose the split to read."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from blockzoo.data.readers.skipped import note_unread
from blockzoo.errors import BlockzooError, some

log = logging.getLogger(__name__)

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")  # in order of preference
_SPLITS = ("train", *_HELD_OUT)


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
    """The file's own name wins over its folders, as in train_test_split/test.csv. The user's own word beats both."""
    if requested not in _SPLITS and requested in _words(name):
        return requested
    return next((word for part in name.parts[::-1] for word in (requested, *_SPLITS) if word in _words(part)), None)


def _words(name: Path | str) -> list[str]:
    return re.split(r"[\W_]+", str(name).lower())
