"""Keys and values in pages of one pool. A row finds its pages through its page table, so rows can share them."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.base import States
from blockzoo.layers.cache.kinds import Addresses, CacheSize, Shapes
from blockzoo.ops.attention.paged import PagedStates
from blockzoo.sharding.mesh import HEADS, WHOLE
from blockzoo.sharding.specs import constrain


class PagedLayer(NamedTuple):
    """One layer's pages. A pass writes its slots after each row's `length`, for which the table must have pages."""

    states: States  # laid out as in `PagedStates`
    table: Array
    length: Array

    @property
    def page_size(self) -> int:
        return self.states[0].shape[3]

    def held(self, keys: Slots, width: int) -> Slots:
        return keys

    def update(self, new: States) -> tuple[Self, States]:
        """Every row is written before any is read, so one pass can hold several chunks of one prompt."""
        layer = self._replace(states=self._written(new))
        return layer, layer.paged(new[0].shape[2]).gathered()

    def paged(self, width: int) -> PagedStates:
        """What attention reads, once a pass over `width` slots has been written."""
        return PagedStates(self.states, self.table, self.length + width)

    def compacted(self, order: Array) -> States:
        key, *others = self.states
        page, offset = self._places(order)
        taken = [key[page, :, :, offset], *(buffer[page, :, offset] for buffer in others)]
        return self._written(tuple(states.swapaxes(1, 2) for states in taken))

    def _entries(self, slots: Array) -> Array:
        return self.length[:, None] + slots

    def _places(self, slots: Array) -> tuple[Array, Array]:
        """[b, n] each: the page of each of a pass's `slots`, and its offset in that."""
        index, offset = jnp.divmod(self._entries(slots), self.page_size)
        return jnp.take_along_axis(self.table, index, axis=1, fill_value=len(self.states[0])), offset

    def _written(self, new: States) -> States:
        places = jnp.stack(self._places(jnp.arange(new[0].shape[2])), axis=-1)

        def write(buffer: Array, states: Array, axis: int) -> Array:
            # An index for each head keeps this a scatter. XLA would turn a single update into copies of the buffer.
            index = jnp.broadcast_to(places[:, None], (*states.shape[:3], 2))
            axes = jax.lax.ScatterDimensionNumbers((3,), (0, axis), (0, axis), (1,), (1,))
            return constrain(jax.lax.scatter(buffer, index, states, axes, mode="drop"), WHOLE, HEADS)

        others = (write(buffer, states, axis=2) for buffer, states in zip(self.states[1:], new[1:], strict=True))
        return write(self.states[0], new[0], axis=3), *others


@dataclass(frozen=True)
class Pages:
    """The kind of cache for a layer that attends to its whole context."""

    is_pooled: ClassVar[bool] = True

    def fitted(self, size: CacheSize) -> "Pages":
        return self

    def shapes(self, like: Shapes, size: CacheSize) -> Shapes:
        shapes = [(size.pages, x.shape[1], x.shape[3], size.page_size) for x in like[:1]]
        shapes += [(size.pages, x.shape[1], size.page_size, x.shape[3]) for x in like[1:]]
        return tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, like, strict=True))

    def layer(self, buffers: States, addresses: Addresses, size: CacheSize) -> PagedLayer:
        return PagedLayer(buffers, addresses.table, addresses.length)
