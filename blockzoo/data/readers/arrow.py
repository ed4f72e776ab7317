"""Read rows from Python iterables and from the tables of pyarrow, `datasets` and pandas, as JSON Lines gives them.

Arrow gives each struct the fields of all the others in its column, as nulls. Left in, they would be taught as the
arguments of a tool call. So null fields are dropped below the top level, and a null that was meant goes with them.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from blockzoo.data.rows.limits import check_unique, unique_keys
from blockzoo.errors import BlockzooError, located

_BATCH = 256  # rows converted at a time


def rows_of(data: Any) -> Iterable[Any]:
    if _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        return data_set_rows(data)
    if _is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return _table_rows(data)
    if _is_instance(data, "pandas", "DataFrame"):
        return _frame_rows(data)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise BlockzooError(
            "Data must be a path, a data set's id, or an iterable of rows. Pick one split, or use a list."
        )
    return data


def _is_instance(data: object, library: str, *classes: str) -> bool:
    """`isinstance` without the slow import. Whoever has made such an object has imported its library already."""
    return any(isinstance(data, getattr(sys.modules.get(library), name, ())) for name in classes)


def _table_rows(table: Any) -> Iterator[dict[str, Any]]:
    with located("The table"):
        for start in range(0, len(table), _BATCH):
            yield from batch_rows(table.slice(start, _BATCH))


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    with located("The DataFrame"):
        check_unique(frame.columns)
    arrow_columns = {name for name, kind in frame.dtypes.items() if hasattr(kind, "pyarrow_dtype")}
    for start in range(0, len(frame), _BATCH):
        for row in frame.iloc[start : start + _BATCH].to_dict("records"):
            for name, cell in row.items():
                # Arrow's lists reach pandas as arrays. A plain list is the user's own, and so are its nulls.
                if name in arrow_columns or isinstance(cell, np.ndarray | dict):
                    row[name] = without_null_fields(cell)
            yield row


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
    """Drops the null fields of a Python value that came from Arrow. `feature` is its type in `datasets`, if known."""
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
