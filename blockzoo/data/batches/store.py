"""Encoded examples, kept in a temporary file so that a data set need not fit in memory."""

import hashlib
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example
from blockzoo.errors import BlockzooError


class ExampleStore:
    def __init__(self, examples: Iterable[Example], builder: RowBuilder) -> None:
        self.builder = builder
        self.slots = array("i")  # the room that each example takes in a row
        self.counted = array("i")  # its real tokens, less those that another example has counted
        self._offsets = array("q", [0])
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for example in examples:
            self._append(example)

    @property
    def tokens(self) -> int:
        return sum(self.counted)

    def digest(self, count: int) -> str:
        """A hash of the first `count` examples."""
        digest = hashlib.sha256()
        end = self._offsets[min(count, len(self))]
        self._file.seek(0)
        while piece := self._file.read(min(2**20, end - self._file.tell())):
            digest.update(piece)
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        self._file.seek(self._offsets[index])
        record = np.frombuffer(self._file.read(self._offsets[index + 1] - self._offsets[index]), np.int32)
        repeated, length = record[:2].tolist()
        answers = record[2 + length :].reshape(-1, 2).tolist()
        return Example(record[2 : 2 + length], tuple((start, end) for start, end in answers), repeated)

    def _append(self, example: Example) -> None:
        parts = ([example.repeated, len(example.token_ids)], example.token_ids, np.ravel(example.answers))
        record = np.concatenate(parts, dtype="<i4").tobytes()
        try:
            written = 0
            while written < len(record):
                written += self._file.write(record[written:])
        except OSError as error:
            raise BlockzooError(
                f"Could not keep the encoded data in {tempfile.gettempdir()}: {error}. Free some space, or set TMPDIR."
            ) from None
        self._offsets.append(self._offsets[-1] + len(record))
        self.slots.append(self.builder.slots(example))
        self.counted.append(len(example.token_ids) - example.repeated)
