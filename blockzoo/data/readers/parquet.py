"""Read rows from Parquet files."""

from collections.abc import Iterator
from pathlib import Path

from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions


def read(path: Path, _options: SourceOptions) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        # With a buffer, a large row group is read in parts.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256, use_threads=False) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise BlockzooError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from None
