"""The endless sequence of training batches. Batch n is a function of the data, the options and n alone."""

import math
from collections.abc import Container, Iterable, Iterator
from itertools import chain, count, islice
from typing import NamedTuple

import numpy as np

from blockzoo.data.batches.batch import Batch, Segment, collate
from blockzoo.data.batches.packing import pack
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.example import Example
from blockzoo.options.data import BatchOptions

# Separate random streams of one seed.
_ORDER = 0
_NOISE = 1
_ROW_MULTIPLE = 16
_WINDOW = 1024  # examples; more than packing looks ahead


class ExampleUse(NamedTuple):
    """One use of an example. With the seed, it fixes that use's noise."""

    epoch: int
    example: int


class Loader:
    """Shuffles and packs examples. `windowed` shuffles within windows, so that more data keeps the first batches."""

    def __init__(self, store: ExampleStore, options: BatchOptions, *, windowed: bool = False) -> None:
        self.store = store
        self.batch_size = options.rows
        self.seed = options.seed
        self.row_length = options.row_length or _default_row_length(max(store.slots), store.builder)
        self.windowed = windowed
        self.shape = (self.batch_size, self.row_length)

    def steps(self, epochs: float) -> int:
        return math.ceil(self._count_rows(epochs) / self.batch_size)

    def batches(
        self, start: int = 0, epochs: float | None = None, own_rows: Container[int] | None = None
    ) -> Iterator[tuple[Batch, int]]:
        """Batches from number `start` on, each with its count of real tokens. The last of `epochs` may be short.

        Rows that are not among `own_rows` are left empty, since another host builds them.
        """
        end = None if epochs is None else self._count_rows(epochs)
        rows = islice(chain.from_iterable(map(self.rows, count())), start * self.batch_size, end)
        while group := list(islice(rows, self.batch_size)):
            own = (uses if own_rows is None or row in own_rows else [] for row, uses in enumerate(group))
            segments = [[self.segment(use, self.store[use.example]) for use in uses] for uses in own]
            tokens = sum(self.store.counted[use.example] for uses in group for use in uses)
            yield collate(segments, self.batch_size, self.row_length), tokens

    def segment(self, use: ExampleUse, example: Example) -> Segment:
        return self.store.builder.lay_out(example, np.random.default_rng([self.seed, _NOISE, *use]))

    def rows(self, epoch: int) -> Iterator[list[ExampleUse]]:
        """The shuffled and packed examples of one epoch."""
        rng = np.random.default_rng([self.seed, _ORDER, epoch])
        total = len(self.store)
        window = _WINDOW if self.windowed else total
        uses = (
            ExampleUse(epoch, first + int(index))
            for first in range(0, total, window)
            for index in rng.permutation(min(window, total - first))
        )
        return pack(uses, lambda use: self.store.slots[use.example], self.row_length)

    def _count_rows(self, epochs: float) -> int:
        shares = (min(epochs - epoch, 1) for epoch in range(math.ceil(epochs)))
        return sum(math.ceil(share * sum(1 for _ in self.rows(epoch))) for epoch, share in enumerate(shares))


def enough_for(
    steps: int, examples: Iterable[Example], builder: RowBuilder, options: BatchOptions
) -> Iterator[Example]:
    """The examples that a stream must give for this many steps: whole windows, with one to spare for packing."""
    slots = longest = in_earlier_windows = 0
    for number, example in enumerate(examples, 1):
        yield example
        slots += builder.slots(example)
        longest = max(longest, builder.slots(example))
        if number % _WINDOW == 0:
            row_length = options.row_length or _default_row_length(longest, builder)
            if in_earlier_windows >= steps * options.rows * row_length:
                return
            in_earlier_windows = slots


def _default_row_length(slots: int, builder: RowBuilder) -> int:
    """The default row length: a multiple of two blocks, so that text is cut alike when a resumed run names it."""
    multiple = math.lcm(_ROW_MULTIPLE, 2 * builder.grid.block_size)
    return math.ceil(slots * builder.examples_per_row / multiple) * multiple
