"""The KV cache."""

from typing import NamedTuple

from jax import Array

from blockzoo.contracts.slots import Slots


class Cache(NamedTuple):
    keys: Slots  # [batch, capacity]: what each place in the cache stands for
    write_at: Array | None = None  # [batch]; None puts the new slots after the stored ones
    layers: tuple[tuple[Array, ...], ...] = ()  # the first pass allocates these

    def stored(self, layer: int) -> tuple[Array, ...]:
        return self.layers[layer] if self.layers else ()
