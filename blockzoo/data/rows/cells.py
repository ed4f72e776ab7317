"""The keys and values of a row, in the ways that files and tables spell them."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from blockzoo.data.rows.limits import check_size, check_unique, unique_keys
from blockzoo.errors import BlockzooError

_MAX_PYTHON_ITEMS = 100_000  # Python's parser takes about a kilobyte for each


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


def parse_cell(value: Any, *, checks_keys: bool = True) -> Any:
    """Parses a list or an object that a table cell holds as text, in JSON or as pandas prints it.

    An array becomes a list, and any other value is returned unchanged. `checks_keys` refuses a repeated key.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            parsed = _parse(value.strip(), checks_keys)
        except BlockzooError as error:
            raise BlockzooError(f"In {value[:60]!r}, {error}") from None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parsed = value
        check_size(parsed)
        return parsed
    return value.tolist() if hasattr(value, "tolist") else value


def objects_in(value: Any, key: str, example: str) -> list[Mapping]:
    """A cell that holds one object or a list of them. The cell, and each object, may be JSON text."""
    parsed = parse_cell(value)
    items = [parse_cell(item) for item in (parsed if isinstance(parsed, list | tuple) else [parsed])]
    for item in items:
        if not isinstance(item, Mapping):
            kind = "plain text" if isinstance(item, str) else f"a {type(item).__name__}"
            fault = "text that is not valid JSON" if opens_object(item) else f"{kind} in place of an object"
            raise BlockzooError(f"{key!r} holds {fault}: {str(item)[:60]!r}. Give a list of objects such as {example}.")
    return items


def opens_object(value: object) -> bool:
    """Whether the value is text that starts as a JSON object does, or as a list of them."""
    return isinstance(value, str) and re.match(r"\s*+\[?\s*+\{", value) is not None


def text_of(value: object, key: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):  # not floats: 1.50 would come back as "1.5"
        return str(value)
    if not isinstance(value, str):
        raise BlockzooError(f"{key!r} is {'missing' if value is None else 'a ' + type(value).__name__}. Give a string.")
    return value


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def is_absent(value: object) -> bool:
    """Whether a cell for objects holds none. Tables spell that as text, or as an object whose fields are all empty."""
    if isinstance(value := parse_cell(value), Mapping):
        return all(map(is_blank, value.values()))
    return is_blank(value) or (isinstance(value, str) and value.strip() in ("", "null", "None"))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=plain_value)


def plain_value(value: Any) -> Any:
    """What stands in JSON for a value that has no form there, such as an array or a date."""
    return dict(value) if isinstance(value, Mapping) else value.tolist() if hasattr(value, "tolist") else str(value)


def _parse(text: str, checks_keys: bool) -> Any:
    with suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=unique_keys if checks_keys else None)
    if text.count(",") >= _MAX_PYTHON_ITEMS:
        return text
    value = ast.literal_eval(tree := ast.parse(text, mode="eval"))
    for node in ast.walk(tree):
        if checks_keys and isinstance(node, ast.Dict):
            check_unique((key.value for key in node.keys if isinstance(key, ast.Constant)), "key")
    return value
