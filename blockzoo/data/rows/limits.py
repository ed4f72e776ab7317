"""The limits on a row of data: its size, its depth, and that no key stands twice."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from blockzoo.errors import BlockzooError

MAX_ROW = 2**24  # characters
MAX_DEPTH = 64
TOO_LARGE = (
    f"The row is larger than the limit of {MAX_ROW:,} characters. "
    "Split it, save many rows as JSON Lines, or give a long text as a .txt file."
)
TOO_DEEP = f"The row nests deeper than the limit of {MAX_DEPTH} levels. Flatten it."


def check_size(value: object) -> None:
    """Refuses a value that is too large or nests too deeply. It goes level by level, so it needs no recursion."""
    level: list[Any] = [value]
    size = 0
    for _ in range(MAX_DEPTH):
        size += sum(len(item) for item in level if isinstance(item, str | list | tuple | Mapping))
        if size > MAX_ROW:
            raise BlockzooError(TOO_LARGE)
        nested = (
            item.values() if isinstance(item, Mapping) else item
            for item in level
            if isinstance(item, list | tuple | Mapping)
        )
        if not (level := [child for children in nested for child in children]):
            return
    raise BlockzooError(TOO_DEEP)


def check_unique(names: Iterable[object], noun: str = "column") -> None:
    """Refuses a name that stands twice, since a dict would keep only one of its values."""
    for name, count in Counter(names).items():
        if count > 1:
            raise BlockzooError(f"the {noun} {name!r} stands twice. Keep one.")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        check_unique((key for key, _ in pairs), "key")
    return result
