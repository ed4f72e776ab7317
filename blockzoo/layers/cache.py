"""Caches of attention's keys and values.

A pass asks its cache which slots the keys stand for (`keys`), gives each layer its part (`layer`), and collects the
parts again (`after`). A layer's *states* are what its attention stores for each slot, [batch, heads, slots, size]:
usually a key and a value. Caches are immutable pytrees, so they pass through `jit` and loops.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.ops.attention.dense import take_rows
from blockzoo.sharding.mesh import HEADS, ROWS
from blockzoo.sharding.specs import constrain

States = tuple[Array, ...]


class LayerCache(Protocol):
    @property
    def states(self) -> States: ...

    def update(self, new: States) -> tuple[Self, States]:
        """The cache with the new slots' states in it, and the states of all keys."""


class Cache(Protocol):
    def keys(self, new: Slots) -> Slots:
        """The slots that a pass over `new` attends to: the cached ones and the new ones."""

    def layer(self, index: int) -> LayerCache: ...

    def after(self, new: Slots, layers: tuple[States, ...]) -> Self:
        """The cache once a pass over `new` has given each layer these states."""


class NoCache(NamedTuple):
    """The slots of a pass attend to each other, and nothing is kept. It serves as its own layer cache."""

    states: States = ()

    def keys(self, new: Slots) -> Slots:
        return new

    def layer(self, index: int) -> Self:
        return self

    def update(self, new: States) -> tuple[Self, States]:
        return self, new

    def after(self, new: Slots, layers: tuple[States, ...]) -> Self:
        return self


NO_CACHE = NoCache()


class ConcatLayer(NamedTuple):
    states: States

    def update(self, new: States) -> tuple["ConcatLayer", States]:
        joined = tuple(jnp.concatenate(pair, axis=2) for pair in zip(self.states, new, strict=False)) or new
        return ConcatLayer(joined), joined


class ConcatCache(NamedTuple):
    """A cache that grows by concatenation, for training: a second pass attends to the slots of a first one."""

    slots: tuple[Slots, ...] = ()  # of each pass so far
    layers: tuple[States, ...] = ()

    def keys(self, new: Slots) -> Slots:
        return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), *self.slots, new)

    def layer(self, index: int) -> ConcatLayer:
        return ConcatLayer(self.layers[index] if self.layers else ())

    def after(self, new: Slots, layers: tuple[States, ...]) -> "ConcatCache":
        return ConcatCache((*self.slots, new), layers)


class KVLayer(NamedTuple):
    states: States  # the first, the key, is stored as [rows, heads, size, capacity], which is how attention reads it
    length: Array
    rows: Array

    def update(self, new: States) -> tuple[Self, States]:
        key = self._write(self.states[0], new[0], axis=3)
        others = [self._write(old, part, axis=2) for old, part in zip(self.states[1:], new[1:], strict=True)]
        seen = take_rows(key, self.rows).mT, *(take_rows(buffer, self.rows) for buffer in others)
        return self._replace(states=(key, *others)), seen

    def read(self, width: int) -> States:
        """The states of `width` entries from each row's `length` on, as `update` takes them."""
        key, *others = self.states
        rows, entries = self.rows[:, None], self._entries(width)
        return tuple(x.swapaxes(1, 2) for x in (key[rows, :, :, entries], *(x[rows, :, entries] for x in others)))

    def _entries(self, width: int) -> Array:
        return self.length[:, None] + jnp.arange(width)

    def _write(self, buffer: Array, new: Array, axis: int) -> Array:
        """`axis` is that of the buffer's entries. A write outside the buffer is dropped."""
        # An index for each head keeps this a scatter. XLA would turn a single update into copies of the whole buffer.
        fields = self.rows[:, None, None], self._entries(new.shape[2])[:, None]
        index = jnp.stack([jnp.broadcast_to(field, new.shape[:3]) for field in fields], axis=-1)
        axes = jax.lax.ScatterDimensionNumbers((3,), (0, axis), (0, axis), (1,), (1,))
        return constrain(jax.lax.scatter(buffer, index, new, axes, mode="drop"), ROWS, HEADS)


class RingLayer(KVLayer):
    """The buffers of a layer with a window. They are shorter than the cache, and entry i is stored at i modulo that."""

    def held(self, keys: Slots, width: int) -> Slots:
        """Of the cache's `keys` for a pass over `width` new slots, those that the buffers hold, in their order.

        Where slots that were trimmed have overwritten an entry, it is outside the window, and so stays hidden.
        """
        size, last = self.states[0].shape[3], self.length[:, None] + width - 1
        index = last - (last - jnp.arange(size)) % size
        held = jax.tree.map(lambda field: jnp.take_along_axis(field, jnp.maximum(index, 0), axis=1), keys)
        return held._replace(example=jnp.where(index >= 0, held.example, PADDING))

    def _entries(self, width: int) -> Array:
        return super()._entries(width) % self.states[0].shape[3]


class KVCache(NamedTuple):
    """The cache for decoding: buffers of a fixed capacity, which each row fills at its own pace.

    A pass writes its slots after the row's `length`. The caller leaves room for that.
    It may run on only some `rows` of the buffers. If it has as many rows as they do, each takes its own or none.
    """

    slots: Slots  # [batch, capacity]: the slot that each entry holds
    length: Array  # [batch]: the entries in use; those after them are never attended to
    layers: tuple[States, ...]
    rows: Array  # [batch]: where each row is in the buffers; one that is past them writes nothing

    @classmethod
    def over(cls, layers: tuple[States, ...], rows: Array, capacity: int, block_size: int) -> "KVCache":
        """Some rows of these buffers. Once it is trimmed, the entries in use are clean tokens, in their order."""
        position = jnp.broadcast_to(jnp.arange(capacity), (len(rows), capacity))
        return cls(Slots.at(position, block_size), jnp.zeros_like(rows), layers, rows)

    @classmethod
    def allocate(cls, like: tuple[States, ...], batch_size: int, capacity: int, sizes: Sequence[int] = ()) -> "KVCache":
        """An empty cache. `like` gives the heads, sizes and types of each layer's states.

        `sizes` limits the entries of the first layers. One that is below the capacity makes a `RingLayer`.
        """

        def buffers(index: int, states: States) -> States:
            entries = min([capacity, *sizes[index : index + 1]])
            key, *others = (jnp.zeros((batch_size, x.shape[1], entries, x.shape[3]), x.dtype) for x in states)
            return key.mT, *others

        layers = tuple(buffers(index, states) if states else () for index, states in enumerate(like))
        return cls.over(layers, jnp.arange(batch_size), capacity, block_size=1)

    def trim(self, length: Array) -> "KVCache":
        """Forget each row's entries from `length` [batch] on. No buffer changes: the next pass writes over them."""
        return self._replace(length=length)

    def keys(self, new: Slots) -> Slots:
        offset = jnp.arange(self.slots.position.shape[1]) - self.length[:, None]  # of each entry, among the new slots
        width = new.position.shape[1]

        def merged(old: Array, fresh: Array) -> Array:
            return jnp.where(offset < 0, old, jnp.take_along_axis(fresh, offset, axis=1, mode="clip"))

        slots = jax.tree.map(merged, self.slots, new)
        return slots._replace(example=jnp.where(offset < width, slots.example, PADDING))

    def layer(self, index: int) -> KVLayer:
        states = self.layers[index]
        is_ring = bool(states) and states[0].shape[3] < self.slots.position.shape[1]
        return (RingLayer if is_ring else KVLayer)(states, self.length, self.rows)

    def after(self, new: Slots, layers: tuple[States, ...]) -> "KVCache":
        return KVCache(self.keys(new), self.length + new.position.shape[1], layers, self.rows)
