"""Turn Arrow's rows into what JSON Lines would give.

Arrow gives each struct the fields of all the others in its column, as nulls. Left in, they would be taught as the
arguments of a tool call. So null fields are dropped below the top level, and a null that was meant goes with them.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from blockzoo.data.rows.names import check_unique, unique_keys


def batch_rows(batch: Any) -> list[dict[str, Any]]:
    """The rows of a `pyarrow.RecordBatch`."""
    check_unique(batch.schema.names)
    rows = batch.to_pylist()
    for column in batch.schema:
        if column.type.num_fields or _is_json(column.type):
            convert = _converter(column.type)
            for row in rows:
                row[column.name] = convert(row[column.name])
    return rows


def data_set_rows(data_set: Any) -> Iterator[Any]:
    """The rows of a `datasets.Dataset` or `IterableDataset`, after any transform that it has."""
    features = data_set.features or {}
    for row in data_set:
        if isinstance(row, dict):
            row = {name: without_null_fields(cell, features.get(name)) for name, cell in row.items()}
        yield row


def without_null_fields(value: Any, feature: Any = None) -> Any:
    """For a value that has left Arrow already. `feature` is its type in `datasets`, if that is known."""
    if type(feature).__name__ == "Json":  # stored as text, so its nulls are its own
        return value
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) else {}
        return {key: without_null_fields(item, fields.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and all(isinstance(item, tuple) and len(item) == 2 for item in value):
        return {key: without_null_fields(item) for key, item in value}  # a map, as pandas gets it from Arrow
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list) and not set(map(type, value)).isdisjoint((dict, list, np.ndarray)):
        return [without_null_fields(item, getattr(feature, "feature", None)) for item in value]
    return value


def _converter(kind: Any) -> Callable[[Any], Any]:
    """A function that mends a value of this Arrow type. The type is examined once, and not for every value."""
    from pyarrow import types

    if _is_json(kind):
        return lambda text: text and json.loads(text)
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda struct: struct and {key: fields[key](item) for key, item in struct.items() if item is not None}
    if types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else unique_keys([(key, convert(item)) for key, item in pairs])
    if hasattr(kind, "value_field") and (kind.value_type.num_fields or _is_json(kind.value_type)):
        convert = _converter(kind.value_type)
        return lambda items: items and [convert(item) for item in items]
    return lambda value: value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
