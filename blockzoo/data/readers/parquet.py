"""Read rows from Parquet files. A file of 1 KB can unpack to gigabytes, so pyarrow reads one row at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blockzoo.data.readers import arrow
from blockzoo.data.readers.text import Located
from blockzoo.data.rows.limits import MAX_ROW, TOO_LARGE
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

MAX_ROW_BYTES = 4 * MAX_ROW  # a character takes up to 4
MAX_GROUP_BYTES = 2**26  # a row group may unpack to this, or to `MAX_GROUP_RATIO` times its size in the file
MAX_GROUP_RATIO = 100
_LIST_ITEM_BYTES = 16


def read(path: Path, _options: SourceOptions) -> Iterator[Located]:
    import pyarrow

    number = 1
    try:
        with _open(path) as file:
            for group in range(file.num_row_groups):
                # Reading no rows raises an error if the group's metadata is damaged. Looking at it would abort Python.
                next(file.reader.iter_batches(0, [group], use_threads=False), None)
                _check_group(path, file.metadata, group)
                for batch in file.iter_batches(1, row_groups=[group], use_threads=False):
                    if batch.get_total_buffer_size() > MAX_ROW_BYTES:
                        raise BlockzooError(TOO_LARGE)
                    yield f"{path}, row {number}", arrow.batch_rows(batch)[0]
                    number += 1
    except BlockzooError as error:
        raise BlockzooError(f"{path}, row {number} or later: {error}") from None
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise BlockzooError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from None


def _open(path: Path, **options: Any) -> Any:
    import pyarrow.parquet

    # With a buffer, a large row group is read in parts.
    return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, **options)


def _check_group(path: Path, metadata: Any, group: int) -> None:
    """Refuses a row group in which reading even one row could fill the memory, since pyarrow unpacks whole pages."""
    rows = metadata.row_group(group).num_rows
    chunks = [metadata.row_group(group).column(index) for index in range(metadata.num_columns)]
    stored = sum(chunk.total_compressed_size for chunk in chunks)
    unpacked = sum(chunk.total_uncompressed_size + _LIST_ITEM_BYTES * (chunk.num_values - rows) for chunk in chunks)
    if rows and unpacked > rows * MAX_ROW_BYTES:
        raise BlockzooError(TOO_LARGE)
    if unpacked > max(MAX_GROUP_BYTES, MAX_GROUP_RATIO * stored):
        raise BlockzooError(
            f"A row group unpacks to more than the limit of {MAX_GROUP_BYTES >> 20} MiB and {MAX_GROUP_RATIO} times "
            "its size. Remove huge rows, or write the file with a smaller row_group_size."
        )
    for index, chunk in enumerate(chunks):
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and chunk.num_values > rows:
            _check_lists(path, metadata, group, index)


def _check_lists(path: Path, metadata: Any, group: int, column: int) -> None:
    """Refuses a row whose list repeats long entries of the column's dictionary, without expanding the entries."""
    from pyarrow import compute, types

    entries = None
    with _open(path, metadata=metadata, read_dictionary=[column]) as file:
        for batch in file.reader.iter_batches(256, [group], column_indices=[column], use_threads=False):
            values = batch.column(0)
            row_of_value = np.arange(len(values))
            while values.type.num_fields:
                if types.is_struct(values.type):
                    values = values.field(0)
                else:
                    row_of_value = row_of_value.repeat(compute.list_value_length(values).fill_null(0))
                    values = values.flatten()
            if not types.is_dictionary(values.type):
                return
            lengths = compute.binary_length(values.dictionary).take(values.indices).fill_null(0)
            if np.bincount(row_of_value, lengths).max(initial=0) > MAX_ROW_BYTES:
                raise BlockzooError(TOO_LARGE)
            if entries and len(values.dictionary) > entries:  # the rest of the column is stored without the dictionary
                return
            entries = len(values.dictionary)
