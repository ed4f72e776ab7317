"""The keys and values of a row, in the ways that files and tables spell them."""

import ast
import json
import math
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from blockzoo.data.limits import check_size
from blockzoo.errors import BlockzooError

_MOST_PYTHON_ITEMS = 100_000  # Python's parser takes about a kilobyte for each


def plain_name(name: object) -> str:
    """Normalises a key, column name or role to lower case with underscores: "Tool Calls" becomes "tool_calls"."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").replace("-", " ").lower().split())


def plain_keys(mapping: Mapping) -> dict[str, Any]:
    """The mapping with plain names as keys. NaN, which is how pandas spells an empty cell, becomes None."""
    result = {
        plain_name(key): None if isinstance(value, float) and math.isnan(value) else value
        for key, value in mapping.items()
    }
    if len(result) < len(mapping):
        raise BlockzooError(f"Two of the keys {list(mapping)} differ only in case or spacing. Keep one.")
    return result


def parse_cell(value: Any) -> Any:
    """Parses a list or an object that a table cell holds as text, in JSON or as pandas prints it.

    An array becomes a list, and any other value is returned unchanged.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        parsed = value
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = _parse(value.strip())
        check_size(parsed)
        return parsed
    return value.tolist() if hasattr(value, "tolist") else value


def objects_in(value: Any, key: str, example: str) -> list[Mapping]:
    """A cell that holds one object or a list of them. The cell, and each object, may be JSON text."""
    parsed = parse_cell(value)
    items = [parse_cell(item) for item in (parsed if isinstance(parsed, list | tuple) else [parsed])]
    for item in items:
        if not isinstance(item, Mapping):
            fault = "holds text that is not valid JSON" if isinstance(item, str) else f"holds a {type(item).__name__}"
            raise BlockzooError(f"{key!r} {fault}: {str(item)[:60]!r}. Give a list of objects such as {example}.")
    return items


def text_of(value: object, key: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):  # not floats: 1.50 would come back as "1.5"
        return str(value)
    if not isinstance(value, str):
        raise BlockzooError(f"{key!r} is {'missing' if value is None else 'a ' + type(value).__name__}. Give a string.")
    return value


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=plain_value)


def plain_value(value: Any) -> Any:
    """What stands in JSON for a value that has no form there, such as an array or a date."""
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return ast.literal_eval(text) if text.count(",") < _MOST_PYTHON_ITEMS else text
