"""File plumbing that several packages share: JSON objects, format versions and atomic writes."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from blockzoo.errors import BlockzooError


def parse_json_object(content: bytes, name: str) -> dict[str, Any]:
    """`name` says where the content is from, for messages."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BlockzooError(f"{name} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise BlockzooError(f"{name} must hold a JSON object. Mend it, or download it again.")
    return value


def check_format_version(record: Mapping[str, Any], known: int, name: str) -> None:
    if record.get("format") != known:
        raise BlockzooError(f"{name} has format {record.get('format')!r}, but {known} is known. Upgrade blockzoo.")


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
