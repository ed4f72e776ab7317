"""Read rows from Python objects: any iterable of rows, and the tables of `datasets`, pyarrow and pandas."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from blockzoo.data.readers import arrow
from blockzoo.data.rows.names import check_unique
from blockzoo.errors import BlockzooError, located

_BATCH = 256  # rows converted at a time


def rows_of(data: Any) -> Iterable[Any]:
    if _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        return arrow.data_set_rows(data)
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
    """These libraries are slow to import, and whoever has made one of their objects has imported them already."""
    return any(isinstance(data, getattr(sys.modules.get(library), name, ())) for name in classes)


def _table_rows(table: Any) -> Iterator[dict[str, Any]]:
    with located("The table"):
        for start in range(0, len(table), _BATCH):
            yield from arrow.batch_rows(table.slice(start, _BATCH))


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    with located("The DataFrame"):
        check_unique(frame.columns)
    arrow_columns = {name for name, kind in frame.dtypes.items() if hasattr(kind, "pyarrow_dtype")}
    for start in range(0, len(frame), _BATCH):
        for row in frame.iloc[start : start + _BATCH].to_dict("records"):
            for name, cell in row.items():
                # Arrow's lists reach pandas as arrays. A plain list is the user's own, and so are its nulls.
                if name in arrow_columns or isinstance(cell, np.ndarray | dict):
                    row[name] = arrow.without_null_fields(cell)
            yield row
