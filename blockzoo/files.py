"""File plumbing that several packages share: output paths, JSON objects, format versions and atomic writes."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from blockzoo.errors import BlockzooError

_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # one slash is enough, since pathlib drops the second


def output_path(given: object, name: str) -> Path:
    """The local path that the user gave as the argument or flag `name`."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise BlockzooError(f"{name} must be a path, and cannot be {given!r}.")
    if _URL.match(os.fspath(given)):
        raise BlockzooError(
            f"{name} {given} is a URL, and blockzoo writes only to folders. "
            "Mount the bucket, as gcsfuse or mountpoint-s3 do, and give the mounted path."
        )
    try:
        path = Path(given).expanduser()
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, RuntimeError, ValueError) as error:  # such as a name that is too long, or an unknown user's home
        raise BlockzooError(f"{name} cannot be {str(given)[:80]!r} ({str(error)[:80]}). Give another path.") from None
    return path


def parse_json_object(content: bytes, name: str, fix: str = "Mend it, or download it again.") -> dict[str, Any]:
    """Parses a JSON object. In error messages, `name` says where the content is from, and `fix` what to do."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BlockzooError(f"{name} is not valid JSON ({error}). {fix}") from None
    if not isinstance(value, dict):
        raise BlockzooError(f"{name} must hold a JSON object. {fix}")
    return value


def read_json(folder: Path, name: str, source: str) -> dict[str, Any]:
    """The JSON object in a file of a checkpoint. `source` is the folder as the user named it."""
    return parse_json_object((folder / name).read_bytes(), f"{source}/{name}")


def check_format_version(record: Mapping[str, Any], known: int, name: str) -> None:
    if record.get("format") != known:
        raise BlockzooError(f"{name} has format {record.get('format')!r}, but {known} is known. Upgrade blockzoo.")


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def sha256_of_parts(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def flush_to_disk(file: Path) -> None:
    with file.open("ab") as stream:
        os.fsync(stream.fileno())


@contextmanager
def atomic_write(file: Path, partial: Path) -> Iterator[IO[bytes]]:
    """Yield `partial`, open for writing. If the block ends well, it replaces `file`, so no reader sees half of it."""
    with partial.open("wb") as stream:
        yield stream
    flush_to_disk(partial)
    partial.replace(file)
