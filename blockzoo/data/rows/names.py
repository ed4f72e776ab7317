"""Refuse a key or a column name that stands twice, since a dict would keep only one of its values."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from blockzoo.errors import BlockzooError


def check_unique(names: Iterable[object], noun: str = "column") -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BlockzooError(f"the {noun} {name!r} stands twice. Keep one.")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        check_unique((key for key, _ in pairs), "key")
    return result
