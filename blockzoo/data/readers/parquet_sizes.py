"""Bound the memory that a Parquet file takes, before it is unpacked. A file of 1 KB can hold gigabytes.

pyarrow unpacks a whole page of each column, and then writes out a value for each time that it is used.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from blockzoo.data.readers.parquet_pages import Page, pages_of
from blockzoo.data.rows.limits import MAX_ROW
from blockzoo.errors import BlockzooError

MAX_BYTES = 4 * MAX_ROW  # of a row, and of a batch of rows; a character takes up to 4
MAX_PAGES = 2**27  # bytes in one page of every column, unless within `MAX_PAGE_RATIO` of their size in the file
MAX_PAGE_RATIO = 32
_BYTES_A_VALUE = 64  # on top of its text, as a Python object, so that millions of empty values count too
_BATCH = 256
_TOO_LARGE = (
    f"A row unpacks to more than the limit of {MAX_BYTES >> 20} MiB, counting {_BYTES_A_VALUE} bytes extra "
    "for each value. Split it, or remove it."
)


def open_parquet(path: Path, **options: Any) -> Any:
    import pyarrow.parquet

    # With a buffer, a large row group is read in parts.
    return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False, **options)


def rows_at_a_time(path: Path, metadata: Any, group: int) -> int:
    """A batch size for the row group that stays near `MAX_BYTES`. Refuses the group if its headers show too much."""
    chunks = metadata.row_group(group)
    with path.open("rb") as file:
        columns = [list(pages_of(file, chunks.column(index))) for index in range(chunks.num_columns)]
    _check_pages([max(pages, key=lambda page: page.unpacked) for pages in columns if pages])
    at_least = at_most = 0.0  # bytes in the largest row
    for index, pages in enumerate(columns):
        least, most = _bytes_a_row(metadata, group, index, pages)
        column = metadata.schema.column(index)
        has_lists = column.max_repetition_level > 0 and column.physical_type == "BYTE_ARRAY"
        if has_lists and least <= MAX_BYTES and _dictionary_bytes(pages) * _indexed(pages) > MAX_BYTES / len(columns):
            # Headers do not show how often one row's list uses a long entry of the dictionary.
            least = max(least, _largest_list(path, metadata, group, index, pages, most))
        else:
            most += _dictionary_bytes(pages)
        at_least, at_most = at_least + least, at_most + max(least, most)
        if at_least > MAX_BYTES:
            raise BlockzooError(_TOO_LARGE)
    return _rows_within_limit(at_most, _BATCH)


def in_parts(batch: Any) -> Iterator[Any]:
    """The batch in parts of at most `MAX_BYTES`. A row that is larger by itself is refused."""
    if batch.get_total_buffer_size() <= MAX_BYTES or batch.nbytes <= MAX_BYTES:
        yield batch
    elif len(batch) == 1:
        raise BlockzooError(_TOO_LARGE)
    else:
        yield from in_parts(batch.slice(0, len(batch) // 2))
        yield from in_parts(batch.slice(len(batch) // 2))


def _check_pages(pages: list[Page]) -> None:
    if any(page.unpacked > MAX_BYTES * max(page.values, 1) for page in pages):
        raise BlockzooError(_TOO_LARGE)
    unpacked, stored = sum(page.unpacked for page in pages), sum(page.stored for page in pages)
    if unpacked > max(MAX_PAGES, MAX_PAGE_RATIO * stored):
        raise BlockzooError(
            f"{stored:,} bytes of pages unpack to {unpacked:,}, past the limit of {MAX_PAGES >> 20} MiB or "
            f"{MAX_PAGE_RATIO} times their size. Remove huge rows, or write the file with smaller row groups."
        )


def _bytes_a_row(metadata: Any, group: int, index: int, pages: list[Page]) -> tuple[float, float]:
    """The least and the most that a column's largest row should take, without what it draws from the dictionary."""
    column, chunks = metadata.schema.column(index), metadata.row_group(group)
    rows = max(chunks.num_rows, 1)
    values_a_row = chunks.column(index).num_values / rows
    # Each row's start is marked in its page, so a page of few bytes and many values holds a long list.
    longest_list = max([values_a_row, *((page.values - rows) / max(page.unpacked, 1) for page in pages)])
    fixed = longest_list * (_BYTES_A_VALUE + max(column.length, 0))
    return fixed + sum(page.unpacked for page in pages) / rows, fixed + values_a_row * _bytes_a_value(pages)


def _bytes_a_value(pages: list[Page]) -> float:
    """The most that a value takes outside the dictionary, on average over a page. A prefixed one may fill its page."""
    plain = (page.unpacked / max(page.values, 1) for page in pages if page.kind == "plain")
    return max([0, *plain, *(page.unpacked for page in pages if page.kind == "prefixed")])


def _dictionary_bytes(pages: list[Page]) -> int:
    return sum(page.unpacked for page in pages if page.kind == "dictionary")


def _indexed(pages: list[Page]) -> int:
    return sum(page.values for page in pages if page.kind == "indexed")


def _rows_within_limit(bytes_a_row: float, most: int) -> int:
    return max(1, min(most, int(MAX_BYTES / max(bytes_a_row, 1))))


def _largest_list(path: Path, metadata: Any, group: int, index: int, pages: list[Page], bytes_a_row: float) -> int:
    """The most bytes in one row of a nested column, which may use one long entry of its dictionary many times.

    The column is read as indices, and only as far as it uses the dictionary.
    """
    largest, values_left = 0, _indexed(pages)
    with open_parquet(path, metadata=metadata, read_dictionary=[index]) as file:
        size = _rows_within_limit(bytes_a_row, 16 * _BATCH)
        for batch in file.reader.iter_batches(size, [group], column_indices=[index], use_threads=False):
            sizes, values = _row_sizes(batch.column(0))
            largest, values_left = max(largest, sizes.max(initial=0)), values_left - values
            if values_left <= 0 or largest > MAX_BYTES:
                break
    return int(largest)


def _row_sizes(array: Any) -> tuple[np.ndarray, int]:
    """The bytes in each item of an array that has one column of strings at its bottom, and the number of strings."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return lengths.fill_null(0).to_numpy().astype(np.int64) + _BYTES_A_VALUE, len(array)
    if types.is_struct(array.type):
        return _row_sizes(array.field(0))
    sizes, values = _row_sizes(array.flatten())
    ends = np.cumsum(compute.list_value_length(array).fill_null(0).to_numpy())
    return np.diff(np.append(0, np.cumsum(sizes))[ends], prepend=0), values
