"""The cache of a layer that reads from left to right: a short convolution, and after it the delta rule if it has one.

A state cannot be trimmed, so the stored one lags: it stands at the start of the page in which the last pass began. Of
each slot since then, a row keeps the step that it took, in a ring: its *tail*. So a rejected draft is forgotten as it
is in attention's cache, and a snapshot can resume at that page. The next pass folds the committed steps into the state.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.ancestry import ancestors
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.base import States
from blockzoo.layers.cache.kinds import Addresses, CacheSize, Shapes
from blockzoo.ops.delta_rule import Memory, Span, Steps, appended


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrentLayer:
    states: States  # the convolution's inputs, and for the delta rule a `Memory` and the position of its state
    addresses: Addresses
    size: CacheSize = field(metadata={"static": True})

    def held(self, keys: Slots, width: int) -> Slots:
        return keys

    def update(self, new: States) -> tuple[Self, States]:
        raise TypeError("A layer whose cache is Recurrent has no keys and values to attend to.")

    def with_inputs(self, x: Array, slots: Slots, width: int) -> tuple[Self, Array]:
        """Caches x [b, n, c]. Returns [b, n, width, c]: the inputs of each slot's last ancestors, and last its own."""
        length = self.addresses.length[:, None, None]
        position = slots.position[..., None] + jnp.arange(1 - width, 1)
        on_path = ancestors(slots, slots) | jnp.eye(x.shape[1], dtype=bool)
        in_pass = (on_path[:, :, None] & (slots.position[:, None, None] == position[..., None])).argmax(axis=-1)
        entry = jnp.where(position < length, position, length + in_pass) % self.states[0].shape[2]

        def of_rows(tail: Array, x: Array, entry: Array, row: Array, length: Array) -> tuple[Array, Array]:
            tail = appended(tail, x[:, :, None], row, length)
            return tail, tail.at[row[:, None, None], 0, entry].get(mode="clip")

        tail, inputs = self._by_rows(of_rows, self.states[0], x, entry)
        return replace(self, states=(tail, *self.states[1:])), jnp.where(position[..., None] >= 0, inputs, 0)

    def with_steps(self, steps: Steps, slots: Slots, kernel: Callable[..., tuple[Array, Memory]]) -> tuple[Self, Array]:
        """Caches the steps of the delta rule, and returns their outputs."""

        def of_rows(buffers: States, steps: Steps, ancestors: Array, row: Array, length: Array) -> tuple[States, Array]:
            *memory, positions = buffers
            folded = jnp.where(length > 0, positions.at[row, 0, 0, 0].get(mode="clip"), 0)
            span = Span(row, folded, length - length % self.size.page_size, length)
            outputs, after = kernel(steps, ancestors, Memory(*memory), span)
            return (*after, positions.at[row, 0, 0, 0].set(span.fold_to, mode="drop")), outputs

        buffers, outputs = self._by_rows(of_rows, self.states[1:], steps, ancestors(slots, slots))
        return replace(self, states=(self.states[0], *buffers)), outputs

    def compacted(self, order: Array) -> States:
        row = self.addresses.rows
        length = self.addresses.length

        def closed_up(tail: Array) -> Array:
            entry = (length[:, None] + order) % tail.shape[2]
            return appended(tail, tail.at[row[:, None], :, entry].get(mode="clip"), row, length)

        inputs, *others = self.states
        if not others:
            return (closed_up(inputs),)
        state, *tails, positions = others
        return closed_up(inputs), state, *map(closed_up, tails), positions

    def _by_rows(self, function: Callable[..., tuple[Any, Array]], buffers: Any, *inputs: Any) -> tuple[Any, Array]:
        """Calls `function(buffers, *inputs, rows, length)`: for one row after another, if one may continue another."""
        inputs = *inputs, self.addresses.rows, self.addresses.length
        if not self.size.has_chunks:
            return function(buffers, *inputs)
        one_by_one = jax.tree.map(lambda x: x[:, None], inputs)
        buffers, results = jax.lax.scan(lambda buffers, row: function(buffers, *row), buffers, one_by_one)
        return buffers, results[:, 0]


@dataclass(frozen=True)
class Recurrent:
    """The kind of cache for a layer whose convolution takes `width` tokens. It does not grow with the context."""

    width: int
    is_pooled: ClassVar[bool] = False

    def fitted(self, size: CacheSize) -> "Recurrent":
        return self

    def shapes(self, like: Shapes, size: CacheSize) -> Shapes:
        def tail(x: jax.ShapeDtypeStruct, entries: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size.rows, x.shape[1], entries, x.shape[3]), x.dtype)

        entries = size.tail or size.page_size + size.overhang
        inputs = tail(like[0], entries + self.width - 1)
        if len(like) == 1:
            return (inputs,)
        key, value, decay = like[1:4]
        positions = jax.ShapeDtypeStruct((size.rows, 1, 1, 1), jnp.int32)
        return inputs, tail(value, key.shape[3]), *(tail(x, entries) for x in (key, value, decay)), positions

    def layer(self, buffers: States, addresses: Addresses, size: CacheSize) -> RecurrentLayer:
        return RecurrentLayer(buffers, addresses, size)
