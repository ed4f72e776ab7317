"""What a pass needs of a cache, and the two caches of training."""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots

States = tuple[Array, ...]


class LayerCache(Protocol):
    @property
    def states(self) -> States: ...

    def held(self, keys: Slots, width: int) -> Slots:
        """Of the cache's `keys` for a pass over `width` slots, those that this layer holds, in its order."""

    def update(self, new: States) -> tuple[Self, States]:
        """The cache with the new slots' states in it, and the states of all keys."""


class Cache(Protocol):
    def keys(self, new: Slots) -> Slots:
        """The slots that a pass over `new` attends to: the cached ones and the new ones."""

    def layer(self, index: int) -> LayerCache: ...

    def after(self, new: Slots, layers: tuple[States, ...]) -> Self:
        """The cache once a pass over `new` has given each layer these states."""


class NoCache(NamedTuple):
    """The slots of a pass attend to each other, and nothing is kept. This serves as its own layer cache."""

    states: States = ()

    def keys(self, new: Slots) -> Slots:
        return new

    def layer(self, index: int) -> Self:
        return self

    def held(self, keys: Slots, width: int) -> Slots:
        return keys

    def update(self, new: States) -> tuple[Self, States]:
        return self, new

    def after(self, new: Slots, layers: tuple[States, ...]) -> Self:
        return self


NO_CACHE = NoCache()


class ConcatLayer(NamedTuple):
    states: States

    def held(self, keys: Slots, width: int) -> Slots:
        return keys

    def update(self, new: States) -> tuple["ConcatLayer", States]:
        joined = tuple(jnp.concatenate(pair, axis=2) for pair in zip(self.states, new, strict=False)) or new
        return ConcatLayer(joined), joined


class ConcatCache(NamedTuple):
    """A cache that grows by concatenation, so that a second training pass attends to the slots of a first one."""

    slots: tuple[Slots, ...] = ()  # of each pass so far
    layers: tuple[States, ...] = ()

    def keys(self, new: Slots) -> Slots:
        return jax.tree.map(lambda *fields: jnp.concatenate(fields, axis=1), *self.slots, new)

    def layer(self, index: int) -> ConcatLayer:
        return ConcatLayer(self.layers[index] if self.layers else ())

    def after(self, new: Slots, layers: tuple[States, ...]) -> "ConcatCache":
        return ConcatCache((*self.slots, new), layers)
