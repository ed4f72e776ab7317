"""Put a finished export in place, so that a reader finds a whole model or none."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from blockzoo.checkpoints import shards
from blockzoo.checkpoints.layouts import CODE_FILES, SAMPLER
from blockzoo.checkpoints.metadata import CONFIG, COPIED_FILES, NAMED_TEMPLATES, find_files
from blockzoo.errors import BlockzooError, some
from blockzoo.files import flush_to_disk

CARD = "README.md"
_STAGING = ".blockzoo-staging"
_SUBFOLDERS = (Path(NAMED_TEMPLATES).parent, Path(SAMPLER).parent)


def check_destination(folder: Path) -> None:
    """Refuse a folder that cannot be written, or that holds anything but an earlier export of ours."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise BlockzooError(f"Cannot write to {folder}: {existing} is not a writable folder. Choose another place.")
    if folder.exists():
        others = _entries(folder) - _exported_files(folder) - {_STAGING}
        if others:
            raise BlockzooError(
                f"{folder} holds files that are no part of a blockzoo export: {some(sorted(others))}. "
                "Choose a new or empty folder."
            )


@contextmanager
def staged_export(folder: Path, *, is_run_folder: bool = False, config: str = CONFIG) -> Iterator[Path]:
    """Yield an empty folder to write into. If all goes well, its files become those of `folder`.

    A run's folder may hold other files too. Any other must be empty, or an earlier export.
    `config` is the file without which nothing loads.
    """
    if not is_run_folder:
        check_destination(folder)
    is_new = not folder.exists()
    staging = folder.with_name(f".{folder.name}{_STAGING}") if is_new else folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
    try:
        staging.mkdir(parents=True)
        yield staging
        for name in _entries(staging):
            flush_to_disk(staging / name)
        if is_new:
            staging.rename(folder)
        else:
            _replace_files(staging, folder, config)
    except OSError as error:
        raise BlockzooError(f"Could not write {folder}: {error}. Free some space, or choose another place.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove_export(folder: Path) -> None:
    """The config goes first, so that no part loads. The weights go last, since they mark the other files as ours."""
    for name in sorted(_exported_files(folder), key=lambda name: (name != CONFIG, name.endswith(".safetensors"))):
        (folder / name).unlink()
    _remove_empty_subfolders(folder)


def _replace_files(staging: Path, folder: Path, config: str) -> None:
    """The config is removed first and put back last, so that old and new files never load as one model."""
    new = _entries(staging)
    stale = _exported_files(folder) - new
    (folder / config).unlink(missing_ok=True)
    # Weights are moved first. If the process dies here, they still mark the folder as an export of ours.
    for name in sorted(new - {config}, key=lambda name: not name.endswith(".safetensors")):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    for name in stale:
        (folder / name).unlink()
    _remove_empty_subfolders(folder)
    (staging / config).replace(folder / config)


def _remove_empty_subfolders(folder: Path) -> None:
    for subfolder in _SUBFOLDERS:
        with suppress(OSError):  # it is removed only if it is empty
            (folder / subfolder).rmdir()


def _entries(folder: Path) -> set[str]:
    """The relative names of what a folder holds, with the files of an export's subfolders listed one by one."""
    paths = set(folder.iterdir())
    for subfolder in (folder / name for name in _SUBFOLDERS):
        if subfolder.is_dir() and not subfolder.is_symlink():
            paths = (paths - {subfolder}) | set(subfolder.iterdir())
    return {path.relative_to(folder).as_posix() for path in paths}


def _exported_files(folder: Path) -> set[str]:
    weights = {file.name for file in folder.glob(shards.PATTERNS[0]) if shards.written_by_blockzoo(file)}
    rest = _entries(folder).intersection(find_files(folder, (CONFIG, CARD, shards.INDEX, *COPIED_FILES, *CODE_FILES)))
    return weights | rest if weights else set()
