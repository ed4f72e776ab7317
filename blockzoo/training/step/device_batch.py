"""Bring a batch from the hosts to the devices."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from blockzoo.data.batches.batch import Batch, fields_with
from blockzoo.sharding.mesh import ROWS, SLOTS, device_count
from blockzoo.sharding.specs import spec

T = TypeVar("T")


class BatchPlacer:
    """Pads a batch to a shape that the mesh divides, and reorders its slots for context parallelism.

    Neither changes a result. `tile` is the size of an attention tile, and `extra` names an objective's own fields.
    """

    def __init__(self, mesh: Mesh | None, rows: int, row_length: int, tile: int, extra: Sequence[str] = ()) -> None:
        self._rows = rows
        self._row_length = row_length
        self._fields = fields_with(extra)
        self._order = balanced_order(row_length, device_count(SLOTS, mesh), tile)
        self.shape = (rows + -rows % device_count(ROWS, mesh), len(self._order))
        self._sharding = NamedSharding(mesh, spec(ROWS, SLOTS)) if mesh else None

    @property
    def own_rows(self) -> set[int] | None:
        """The rows that this host must build, or None for all."""
        if self._sharding is None:
            return None
        parts = self._sharding.addressable_devices_indices_map(self.shape).values()
        return {row for part in parts if part for row in range(self.shape[0])[part[0]]}

    @property
    def abstract(self) -> Batch:
        """The shapes and shardings of what `put` returns."""
        return {
            name: jax.ShapeDtypeStruct(self.shape, dtype, sharding=self._sharding)
            for name, dtype in self._fields.items()
        }

    def put(self, batch: Batch) -> Batch:
        if self._sharding is None:
            return batch
        padding = [(0, self.shape[0] - self._rows), (0, self.shape[1] - self._row_length)]
        reordered = {name: np.pad(field, padding)[:, self._order] for name, field in batch.items()}
        return {
            name: jax.make_array_from_callback(self.shape, self._sharding, x.__getitem__)
            for name, x in reordered.items()
        }

    def restored(self, per_slot: np.ndarray) -> np.ndarray:
        """The inverse of `put`, for an array with a value for each slot."""
        return per_slot[: self._rows, np.argsort(self._order)[: self._row_length]]


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Yields the items, and builds each on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def balanced_order(length: int, devices: int, tile: int) -> np.ndarray:
    """The slots of a padded row, in an order that gives each device of the context axis as much attention to do.

    Later slots attend to more keys, so stretches of slots are assigned in a zigzag: to devices 0, 1, 1, 0, 0, 1...
    """
    if devices == 1:
        return np.arange(length)
    stretch = min(tile, -(-length // (2 * devices)))
    rounds = np.arange(length + -length % (2 * devices * stretch)).reshape(-1, devices, stretch)
    rounds[1::2] = rounds[1::2, ::-1]
    return rounds.swapaxes(0, 1).ravel()
