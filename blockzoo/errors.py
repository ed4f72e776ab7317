"""`BlockzooError`, the only exception that users are meant to see, and helpers for writing its messages."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import pydantic

T = TypeVar("T")


class BlockzooError(ValueError):
    """A mistake in the input. The message names the cause and the fix."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Prefixes any BlockzooError raised inside with `place`, such as "a.csv, line 3", unless it starts with that."""
    try:
        yield
    except BlockzooError as error:
        raise BlockzooError(str(error) if str(error).startswith(place) else f"{place}: {error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}."


def some(items: Sequence[object], limit: int = 8) -> str:
    """The first `limit` items, joined by commas, and a count of the rest: "a, b and 3 more"."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + rest


def validated(kind: type[T], values: Mapping[str, Any], describe: Callable[[str], str]) -> T:
    """Builds the dataclass `kind` from untrusted values, which pydantic checks against its annotations.

    `describe` turns a field's name into the name that an error message shows, such as a flag.
    """
    try:
        return _adapter(kind).validate_python(dict(values))  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        if isinstance(cause := problem.get("ctx", {}).get("error"), BlockzooError):
            raise cause from None
        raise reworded(error, describe(str(problem["loc"][0]))) from None


def reworded(error: pydantic.ValidationError, name: str) -> BlockzooError:
    """Pydantic's first complaint, as a message about the setting `name`."""
    problem = error.errors()[0]
    if problem["type"] == "missing":
        return BlockzooError(f"{name} is missing. Add it.")
    return BlockzooError(f"{name} cannot be {problem['input']!r}. {problem['msg'].replace('Input', 'It')}.")


@cache
def _adapter(kind: type) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind)
