"""Read rows from Hugging Face data sets, on the Hub or in a folder that `save_to_disk` wrote."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blockzoo.data.readers import arrow, files, folders
from blockzoo.data.readers.skipped import note_unread
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OWN_FILES = ("dataset_dict.json", "dataset_info.json", "state.json")


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def read_saved(folder: Path, options: SourceOptions, held_out: bool) -> Iterator[Located]:
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:  # the errors of `datasets` have no common base class
        raise BlockzooError(f"The data set in {folder} cannot be read ({_reason(error)}). Save it again.") from None
    strangers = [path for path in sorted(folder.rglob("*")) if files.has_reader(path) and path.name not in _OWN_FILES]
    note_unread(
        folder, "no part of the saved data set", [path.relative_to(folder) for path in strangers], is_expected=False
    )
    return _rows(str(folder), loaded, options, held_out)


def read_hub(name: str, options: SourceOptions, held_out: bool) -> Iterator[Located]:
    import datasets

    try:
        loaded = datasets.load_dataset(name, options.subset, split=options.split, streaming=options.streaming)
    except Exception as error:
        raise BlockzooError(
            f"There is no file or folder {name!r}, and it did not load as a data set on the Hub ({_reason(error)}). "
            "Check the name, and --subset and --split."
        ) from None
    return _rows(name, loaded, options, held_out)


def _rows(name: str, loaded: Any, options: SourceOptions, held_out: bool) -> Iterator[Located]:
    if isinstance(loaded, dict):
        chosen = folders.choose_split(name, list(loaded), options.split, held_out)
        note_unread(name, "other splits", [split for split in loaded if split != chosen])
        loaded = loaded[chosen]
    elif options.split and Path(name).exists() and options.split != str(loaded.split):
        raise BlockzooError(f"{name} is one table, and has no split {options.split!r}. Leave the split out.")
    number = 0
    try:
        for number, row in enumerate(arrow.data_set_rows(loaded), 1):
            yield f"{name}, row {number}", row
    except Exception as error:
        raise BlockzooError(f"{name}, row {number + 1}: it cannot be read ({_reason(error)}). Try again.") from None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
