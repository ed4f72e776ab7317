"""Read rows from Parquet files."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blockzoo.data.readers import arrow, bounds, parquet_sizes
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

_EMPTY_ROW = 16  # bytes that any row counts for, since a row of nulls takes none


def read(path: Path, _options: SourceOptions) -> Iterator[Located]:
    import pyarrow

    number = 0
    try:
        if path.stat().st_size < bounds.CHECKED:  # so that a file past a limit is refused before any of it is tokenized
            deque(_batches(path), maxlen=0)
        for batch in _batches(path):
            for row in arrow.batch_rows(batch):
                number += 1
                yield f"{path}, row {number}", row
    except BlockzooError as error:
        raise BlockzooError(f"{path}, row {number + 1} or later: {error}") from None
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError) as error:
        raise BlockzooError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from None


def _batches(path: Path) -> Iterator[Any]:
    """Yields record batches that are small enough to be turned into Python objects."""
    stored, unpacked, in_long_rows = path.stat().st_size, 0, 0
    with parquet_sizes.open_parquet(path) as file:
        for group in range(file.num_row_groups):
            # Reading no rows raises an error if the group's metadata is damaged. Looking at it would abort the process.
            next(file.reader.iter_batches(0, [group], use_threads=False), None)
            size = parquet_sizes.rows_at_a_time(path, file.metadata, group)
            for batch in file.iter_batches(size, row_groups=[group], use_threads=False):
                unpacked += (batch_bytes := max(batch.nbytes, _EMPTY_ROW * len(batch)))
                if batch_bytes >= bounds.LONG_ROW * len(batch):
                    in_long_rows += batch_bytes
                if in_long_rows > max(bounds.STRETCH, bounds.MAX_RATIO * stored):
                    fault = bounds.TOO_PACKED.format(bounds.MAX_RATIO)
                    raise BlockzooError(f"{fault} Split its longest rows, or remove them.")
                if unpacked > max(bounds.MAX_REPETITION, bounds.MAX_PARQUET_RATIO * stored):
                    fault = bounds.TOO_PACKED.format(bounds.MAX_PARQUET_RATIO)
                    raise BlockzooError(f"{fault} If that is meant, save it as JSON Lines.")
                yield from parquet_sizes.in_parts(batch)
