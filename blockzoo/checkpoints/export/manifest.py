"""The record of what an export wrote, which tells its untouched files from those that someone has edited since."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

MANIFEST = "blockzoo_export.json"


class Manifest(BaseModel):
    format: Literal[1] = 1
    model: str | None = None  # a fingerprint of the model that was exported
    files: dict[str, str] = {}  # the SHA-256 of each, by its relative name

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """One that is missing or unreadable vouches for no file."""
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            return cls()

    def changed(self, folder: Path, names: Iterable[str]) -> list[str]:
        """Those of the folder's files that are not as the export wrote them."""
        return sorted(name for name in names if name != MANIFEST and self.files.get(name) != _digest(folder / name))


def write_manifest(folder: Path, names: Iterable[str], model: str | None) -> None:
    manifest = Manifest(model=model, files={name: _digest(folder / name) for name in sorted(names)})
    (folder / MANIFEST).write_text(json.dumps(manifest.model_dump(), indent=2) + "\n")


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
