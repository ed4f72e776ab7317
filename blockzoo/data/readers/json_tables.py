"""Find the rows in a JSON object that holds many: a wrapper around an array, or a table as pandas writes it."""

from collections.abc import Iterable
from typing import Any

from blockzoo.data.rows.cells import plain_name
from blockzoo.data.rows.formats import Columns, has_format
from blockzoo.data.rows.names import check_unique
from blockzoo.errors import BlockzooError, some
from blockzoo.options.data import ROW_KEYS

AS_RECORDS = 'Save one object for each row, as pandas does with to_json(orient="records", lines=True).'


def keys_with_rows(value: dict[str, Any], columns: Columns) -> list[str]:
    """The keys that hold an array of rows, such as "data" in {"version": 1, "data": [...]}."""
    own = _row_keys(columns) if has_format(value, columns) else set()
    return [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict)
        if plain_name(key) not in own and has_format(items[0], columns)
    ]


def table_rows(value: dict[str, Any], columns: Columns) -> list[Any] | None:
    """The rows of an object that is a whole file, or None if it is one row. One that may be either is refused."""
    if {"columns", "data"} <= value.keys() <= {"columns", "index", "data"} and not has_format(value, columns):
        return _from_split(value["columns"], value["data"])
    if value and _are_all(value.values(), dict):
        return _from_objects(value, columns)
    if has_format(value, columns) and _are_all(value.values(), list):
        return _from_lists(value, columns)
    return None


def _from_split(names: Any, rows: Any) -> list[Any] | None:
    """pandas' orient "split": {"columns": ["text"], "data": [["a"], ["b"]]}."""
    if not _are_all([names, rows], list) or not _are_all(rows, list):
        return None
    check_unique(names := list(map(str, names)))
    if any(len(row) != len(names) for row in rows):
        raise BlockzooError(f"the rows in 'data' do not all have a cell for each of the 'columns'. {AS_RECORDS}")
    return [dict(zip(names, row, strict=True)) for row in rows]


def _from_objects(value: dict[str, dict[str, Any]], columns: Columns) -> list[Any] | None:
    """pandas' orients "columns", {"text": {"0": "a"}}, and "index", {"0": {"text": "a"}}.

    Only numbers are sure to be labels of rows: {"text": {"en": "a", "de": "b"}} may be one row.
    """
    labels = next(iter(value.values())).keys()
    if labels and _are_numbers(labels) and all(column.keys() == labels for column in value.values()):
        return [{name: column[label] for name, column in value.items()} for label in labels]
    if _are_numbers(value) and not has_format(value, columns):
        return list(value.values())
    is_message = not {"role", "from"}.isdisjoint(map(plain_name, labels))
    if not is_message and (has_format(value, columns) or has_format(labels, columns)):
        raise BlockzooError(f"the keys {some(list(value))} hold objects, and may be one row or a table. {AS_RECORDS}")
    return None


def _from_lists(value: dict[str, list[Any]], columns: Columns) -> list[Any] | None:
    """A list for each column: {"prompt": ["a", "b"], "completion": ["c", "d"]}."""
    own = _row_keys(columns)
    cells = [cell for name, column in value.items() if plain_name(name) in own for cell in column]
    if any(isinstance(cell, dict) for cell in cells) or not any(isinstance(cell, str | list) for cell in cells):
        return None  # the messages or the token ids of one row
    if len(set(map(len, value.values()))) > 1:
        raise BlockzooError(f"the keys {some(list(value))} hold lists of different lengths. {AS_RECORDS}")
    if len(value) == 1 and not _are_all(cells, list):
        raise BlockzooError(f"{next(iter(value))!r} is a list, of many rows or of the parts of one. {AS_RECORDS}")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _row_keys(columns: Columns) -> set[str]:
    return {*ROW_KEYS, *map(plain_name, columns.values())}


def _are_all(items: Iterable[object], kind: type) -> bool:
    return all(isinstance(item, kind) for item in items)


def _are_numbers(labels: Iterable[str]) -> bool:
    return all(label.removeprefix("-").isdecimal() for label in labels)
