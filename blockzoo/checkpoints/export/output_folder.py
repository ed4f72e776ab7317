"""Put a finished export in place, so that a reader finds a whole model or none."""

import filecmp
import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from blockzoo.checkpoints.export.formats import CODE_FILES, SAMPLER
from blockzoo.checkpoints.metadata import CONFIG, COPIED_FILES, NAMED_TEMPLATES, find_files
from blockzoo.checkpoints.multimodal import PROCESSOR_FILES
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors import shards
from blockzoo.errors import BlockzooError, some
from blockzoo.files import atomic_write, flush_to_disk, sha256_of

log = logging.getLogger(__name__)

MANIFEST = "blockzoo_export.json"
EXPORTED_PATTERNS = (CONFIG, CARD, MANIFEST, *shards.PATTERNS, *COPIED_FILES, *PROCESSOR_FILES, *CODE_FILES)
_EDITED = "edited"
_STAGING = ".blockzoo-staging"
_SUBFOLDERS = (Path(NAMED_TEMPLATES).parent, Path(SAMPLER).parent)


class Manifest(BaseModel):
    """The record of what an export wrote, which tells untouched files from those that were edited since."""

    format: Literal[1] = 1
    model: str | None = None  # a fingerprint of the model that was exported
    files: dict[str, str] = {}  # the SHA-256 of each, by its relative name

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads the folder's manifest. A missing or unreadable manifest is empty, so every file counts as changed."""
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            return cls()

    def to_json(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"

    def changed(self, folder: Path, names: Iterable[str]) -> list[str]:
        """The `names` whose files differ from what the export wrote."""
        return sorted(name for name in names if name != MANIFEST and self.files.get(name) != sha256_of(folder / name))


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


def check_replaceable(folder: Path, fingerprint: str, how_to_insist: str) -> None:
    """Refuse to replace an export, unless it is of the model with this `fingerprint`, and untouched."""
    if not folder.exists() or not (names := _exported_files(folder)):
        return
    if (manifest := Manifest.read(folder)).model != fingerprint:
        found = "an export that may be of another model"
    elif edited := manifest.changed(folder, names):
        found = f"an export whose files were changed since: {some(edited)}"
    else:
        return
    raise BlockzooError(f"{folder} holds {found}. Choose another folder, or {how_to_insist} to replace it.")


@contextmanager
def staged_export(folder: Path, *, fingerprint: str | None = None, config: str = CONFIG) -> Iterator[Path]:
    """Yield an empty folder to write into. If all goes well, its files become those of `folder`.

    With a `fingerprint` of the model, the caller has checked what is replaced. A run's export has none, and cannot
    refuse after hours of training, so it keeps a copy of each edited file. Nothing loads without the file `config`.
    """
    is_new = not folder.exists()
    staging = folder.with_name(f".{folder.name}{_STAGING}") if is_new else folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed process
    try:
        staging.mkdir(parents=True)
        yield staging
        hashes = {name: sha256_of(staging / name) for name in sorted(_entries(staging))}
        manifest = Manifest(model=fingerprint, files=hashes)
        (staging / MANIFEST).write_bytes(manifest.to_json())
        for name in _entries(staging):
            flush_to_disk(staging / name)
        if is_new:
            staging.rename(folder)
        else:
            old = _exported_files(folder) if fingerprint else _written_files(folder)
            if fingerprint is None:
                _set_edited_files_aside(folder, old | _entries(staging), staging)
            _replace_files(staging, folder, config, old)
    except OSError as error:
        raise BlockzooError(f"Could not write {folder}: {error}. Free some space, or choose another place.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def set_card_section(folder: Path, title: str, text: str) -> None:
    """Adds a section to an export's card, or replaces it. A card that the user has edited is left alone."""
    manifest = Manifest.read(folder)
    if not (folder / CARD).is_file() or manifest.changed(folder, [CARD]):
        return
    others = re.sub(rf"\n## {title}\n.*?(?=\n## |\Z)", "", (folder / CARD).read_text("utf-8"), flags=re.DOTALL)
    with atomic_write(folder / CARD, folder / ".card.partial") as file:
        file.write(f"{others}\n## {title}\n\n{text}\n".encode())
    manifest.files[CARD] = sha256_of(folder / CARD)
    with atomic_write(folder / MANIFEST, folder / ".card.partial") as file:
        file.write(manifest.to_json())


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Writes each file by its relative name. Text is written as UTF-8."""
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def remove_export(folder: Path) -> None:
    """Deletes an export: the config first, so that no part loads, and the weights last, since they mark it as ours."""
    _set_edited_files_aside(folder, names := _written_files(folder))
    for name in sorted(names, key=lambda name: (name != CONFIG, name.endswith(".safetensors"))):
        (folder / name).unlink()
    _remove_empty_subfolders(folder)


def _set_edited_files_aside(folder: Path, names: set[str], staging: Path | None = None) -> None:
    """Copies edited files to edited/N. Skips weights, which checkpoints hold, and files that `staging` equals."""
    small = (name for name in names & _entries(folder) if ".safetensors" not in name)
    for name in Manifest.read(folder).changed(folder, small):
        if not (staging and (staging / name).is_file() and filecmp.cmp(folder / name, staging / name, shallow=False)):
            copies = (folder / _EDITED / str(number) / name for number in count(1))
            copy = next(copy for copy in copies if not copy.exists())
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, copy)
            log.warning("%s may have been edited, and the new export replaces it. A copy is in %s.", name, copy.parent)


def _replace_files(staging: Path, folder: Path, config: str, old: set[str]) -> None:
    """Moves the staged files in. The config is absent meanwhile, so that old and new files never load as one model."""
    new = _entries(staging)
    stale = old - new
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


def _written_files(folder: Path) -> set[str]:
    """The export's files, less those that the user has added since, such as a licence."""
    names = _exported_files(folder)
    listed = Manifest.read(folder).files
    return {name for name in names if not listed or name in (*listed, MANIFEST) or ".safetensors" in name}


def _exported_files(folder: Path) -> set[str]:
    weights = {file.name for file in folder.glob(shards.PATTERNS[0]) if shards.written_by_blockzoo(file)}
    rest = _entries(folder).intersection(find_files(folder, EXPORTED_PATTERNS))
    return weights | {name for name in rest if not name.endswith(".safetensors")} if weights else set()
