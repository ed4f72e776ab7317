"""Caches of attention's keys and values.

A pass asks its cache which slots the keys stand for (`keys`), gives each layer its part (`layer`), and collects the
parts again (`after`). A layer's *states* are what its attention stores for each slot, [batch, heads, slots, size]:
usually a key and a value. Caches are immutable pytrees, so they pass through `jit` and loops.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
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


class PrefixLayer(NamedTuple):
    states: States

    def update(self, new: States) -> tuple["PrefixLayer", States]:
        joined = tuple(jnp.concatenate(pair, axis=2) for pair in zip(self.states, new, strict=False)) or new
        return PrefixLayer(joined), joined


class PrefixCache(NamedTuple):
    """A cache that grows by concatenation, for training: a second pass attends to the slots of a first one."""

    slots: tuple[Slots, ...] = ()  # of each pass so far
    layers: tuple[States, ...] = ()

    def keys(self, new: Slots) -> Slots:
        return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), *self.slots, new)

    def layer(self, index: int) -> PrefixLayer:
        return PrefixLayer(self.layers[index] if self.layers else ())

    def after(self, new: Slots, layers: tuple[States, ...]) -> "PrefixCache":
        return PrefixCache((*self.slots, new), layers)


class KVLayer(NamedTuple):
    states: States  # the first, the key, is stored as [batch, heads, size, capacity], which is how attention reads it
    length: Array

    def update(self, new: States) -> tuple[Self, States]:
        key = self._write(self.states[0], new[0].mT, axis=3)
        others = [self._write(old, part, axis=2) for old, part in zip(self.states[1:], new[1:], strict=True)]
        return self._replace(states=(key, *others)), (key.mT, *others)

    def _write(self, buffer: Array, new: Array, axis: int) -> Array:
        # An index for each head makes this a scatter. XLA would turn a single update into copies of the whole buffer.
        write = jax.vmap(jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 2)))
        return constrain(write(buffer, new, jnp.broadcast_to(self.length[:, None], new.shape[:2])), ROWS, HEADS)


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

    def _write(self, buffer: Array, new: Array, axis: int) -> Array:
        def write(buffer: Array, new: Array, length: Array) -> Array:
            index = (length + jnp.arange(new.shape[axis - 1])) % buffer.shape[axis - 1]
            return buffer.at[(*[slice(None)] * (axis - 1), index)].set(new, unique_indices=True)

        return constrain(jax.vmap(write)(buffer, new, self.length), ROWS, HEADS)


class KVCache(NamedTuple):
    """The cache for decoding: buffers of a fixed capacity, which each row fills at its own pace.

    A pass writes its slots after the row's `length`. The caller leaves room for that.
    """

    slots: Slots  # [batch, capacity]: the slot that each entry holds
    length: Array  # [batch]: the entries in use; those after them are never attended to
    layers: tuple[States, ...]

    @classmethod
    def allocate(cls, like: tuple[States, ...], batch_size: int, capacity: int, sizes: Sequence[int] = ()) -> "KVCache":
        """An empty cache. `like` gives the heads, sizes and types of each layer's states.

        `sizes` limits the entries of the first layers. One that is below the capacity makes a `RingLayer`.
        """

        def buffers(index: int, states: States) -> States:
            entries = min([capacity, *sizes[index : index + 1]])
            key, *others = (jnp.zeros((batch_size, x.shape[1], entries, x.shape[3]), x.dtype) for x in states)
            return key.mT, *others

        slots = Slots.at(jnp.zeros((batch_size, capacity), jnp.int32), block_size=1)
        layers = tuple(buffers(index, states) if states else () for index, states in enumerate(like))
        return cls(slots, jnp.zeros(batch_size, jnp.int32), layers)

    def trim(self, length: Array) -> "KVCache":
        """Forget each row's entries from `length` [batch] on. No buffer changes: the next pass writes over them."""
        return self._replace(length=length)

    def copy_rows(self, source: "KVCache", source_rows: Array, rows: Array) -> "KVCache":
        """This cache, with its `rows` replaced by the `source_rows` of one of the same capacity."""
        return jax.tree.map(lambda ours, theirs: ours.at[rows].set(theirs[source_rows]), self, source)

    def sharded(self) -> "KVCache":
        """On a mesh, the buffers split by row and by head, and the rest whole."""
        slots, length = jax.tree.map(constrain, (self.slots, self.length))
        return KVCache(slots, length, jax.tree.map(lambda buffer: constrain(buffer, ROWS, HEADS), self.layers))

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
        return (RingLayer if is_ring else KVLayer)(states, self.length)

    def after(self, new: Slots, layers: tuple[States, ...]) -> "KVCache":
        return KVCache(self.keys(new), self.length + new.position.shape[1], layers)
