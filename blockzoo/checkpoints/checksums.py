"""Seal a folder with the SHA-256 of each of its files, and find out later whether any has changed."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import pydantic

from blockzoo.files import flush_to_disk, sha256_of

CHECKSUMS = "checksums.json"


class _Checksums(pydantic.BaseModel, strict=True):
    format: Literal[1]
    sha256: dict[str, str] = pydantic.Field(min_length=1)  # by the file's path inside the folder


def write_checksums(folder: Path) -> None:
    """Writes the checksum of each file in the folder, and flushes all of them to the disk."""
    checksums = _checksums(folder)
    (folder / CHECKSUMS).write_text(_Checksums(format=1, sha256=checksums).model_dump_json(indent=2))
    for name in (*checksums, CHECKSUMS):
        flush_to_disk(folder / name)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, if anything. Added files, such as a file manager's, do no harm."""
    try:
        expected = _Checksums.model_validate_json((folder / CHECKSUMS).read_bytes())
        found = _checksums(folder)
    except pydantic.ValidationError:
        return f"{CHECKSUMS} is not valid"
    except OSError as error:
        return f"a file cannot be read: {error}"
    for name, checksum in expected.sha256.items():
        if found.get(name) != checksum:
            return f"{name} does not match its checksum" if name in found else f"{name} is missing"
    return None


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        return dict(
            zip((file.relative_to(folder).as_posix() for file in files), pool.map(sha256_of, files), strict=True)
        )
