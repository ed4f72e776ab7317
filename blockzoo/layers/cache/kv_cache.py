"""The KV cache of decoding: every layer's buffers, as some rows see them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.layers.cache.base import States
from blockzoo.layers.cache.kinds import Addresses, CacheKind, CacheSize, KVLayer, Shapes

Buffers = tuple[States, ...]  # by layer


class CacheLayout(NamedTuple):
    """All that a compiled program fixes about the cache."""

    kinds: tuple[CacheKind, ...]  # by layer
    size: CacheSize

    @classmethod
    def fit(cls, declared: tuple[CacheKind, ...], size: CacheSize) -> "CacheLayout":
        return cls(tuple(kind.fitted(size) for kind in declared), size)

    @property
    def row_layers(self) -> tuple[int, ...]:
        """The layers whose state belongs to a row, and not to the pool."""
        return tuple(index for index, kind in enumerate(self.kinds) if not kind.is_pooled)

    def shapes(self, like: tuple[Shapes, ...]) -> tuple[Shapes, ...]:
        return tuple(kind.shapes(states, self.size) for kind, states in zip(self.kinds, like, strict=True))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """A pass writes its slots after each row's committed entries. Those that `commit` does not name are forgotten."""

    layout: CacheLayout = field(metadata={"static": True})
    layers: Buffers
    addresses: Addresses

    @property
    def length(self) -> Array:
        return self.addresses.length

    def keys(self, new: Slots) -> Slots:
        entry = jnp.arange(self.layout.size.capacity)
        offset = entry - self.length[:, None]  # of each entry, among the new slots
        # A pass starts at a block's boundary, so the committed entries count as a block before all others.
        committed = Slots.at(entry, block_size=1)._replace(block=jnp.full_like(entry, -1))

        def merged(old: Array, fresh: Array) -> Array:
            return jnp.where(offset < 0, old, jnp.take_along_axis(fresh, offset, axis=1, mode="clip"))

        slots = jax.tree.map(merged, committed, new)
        return slots._replace(example=jnp.where(offset < new.position.shape[1], slots.example, PADDING))

    def layer(self, index: int) -> KVLayer:
        return self.layout.kinds[index].layer(self.layers[index], self.addresses, self.layout.size)

    def after(self, new: Slots, layers: Buffers) -> "KVCache":
        return replace(self, layers=layers)

    def commit(self, accepted: Array, *, is_chain: bool = True) -> "KVCache":
        """End a pass. `accepted` [b, n] marks which of its first n slots stay, in the order of their positions.

        In a chain they are the leading slots, so nothing moves. Otherwise, as for a path in a tree, they close up.
        """
        layers = self.layers
        if not is_chain:
            order = jnp.argsort(~accepted, axis=1, stable=True)
            layers = tuple(states and self.layer(index).compacted(order) for index, states in enumerate(layers))
        return KVCache(self.layout, layers, self.addresses._replace(length=self.length + accepted.sum(axis=1)))
