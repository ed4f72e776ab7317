"""The cache of a sliding window: each row owns a few pages, and entry i is stored at i modulo their entries."""

import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.layers.cache.base import States
from blockzoo.layers.cache.kinds import Addresses, CacheKind, CacheSize, Shapes
from blockzoo.layers.cache.pages import PagedLayer, Pages


class RingLayer(PagedLayer):
    def held(self, keys: Slots, width: int) -> Slots:
        """An entry that a rejected draft has overwritten is outside the window, and so stays hidden."""
        last = self.length[:, None] + width - 1
        index = last - (last - jnp.arange(self._size)) % self._size
        held = jax.tree.map(lambda field: jnp.take_along_axis(field, jnp.maximum(index, 0), axis=1), keys)
        return held._replace(example=jnp.where(index >= 0, held.example, PADDING))

    @property
    def _size(self) -> int:
        return self.table.shape[1] * self.page_size

    def _entries(self, slots: Array) -> Array:
        return super()._entries(slots) % self._size


@dataclass(frozen=True)
class Ring:
    """The kind of cache for a layer with a sliding window. Its memory does not grow with the context."""

    window: int
    is_pooled: ClassVar[bool] = False

    def fitted(self, size: CacheSize) -> CacheKind:
        """A ring as long as a row would save nothing, and could not be shared."""
        return self if self._pages(size) * size.page_size < size.capacity else Pages()

    def shapes(self, like: Shapes, size: CacheSize) -> Shapes:
        return Pages().shapes(like, size._replace(pages=size.rows * self._pages(size)))

    def layer(self, buffers: States, addresses: Addresses, size: CacheSize) -> RingLayer:
        count = self._pages(size)
        return RingLayer(buffers, addresses.rows[:, None] * count + jnp.arange(count), addresses.length)

    def _pages(self, size: CacheSize) -> int:
        return math.ceil((self.window + size.overhang) / size.page_size)
