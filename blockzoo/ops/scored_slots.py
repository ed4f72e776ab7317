"""Apply a function to the scored slots of a batch, a chunk at a time, so that their logits never exist all at once.

Unlike `cross_entropy`, each slot's result has a gradient. The price is that the backward pass computes a chunk again.
Shapes: b rows, l slots in a row, c of them in a chunk.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.sharding.mesh import ROWS, SLOTS, WHOLE, current_mesh, device_count
from blockzoo.sharding.specs import constrain


def at_scored_slots(function: Callable[..., Any], is_scored: Array, *inputs: Array, chunk: int) -> Any:
    """Maps `function` over the scored slots. It takes a chunk [b, c, ...] of each input, and gives arrays [b, c].

    The results are [b, l], and 0 where a slot is not scored. `chunk` counts the slots of one device.
    """
    rows, length = is_scored.shape
    mesh = current_mesh()
    width = min(max(chunk * device_count(ROWS, mesh) // rows, 1) * device_count(SLOTS, mesh), length)
    order = jnp.argsort(~is_scored, axis=1, stable=True)  # scored slots first, so that later chunks can be skipped

    def in_chunks(x: Array) -> Array:
        padded = jnp.pad(gather(x, order), [(0, 0), (0, -length % width)] + [(0, 0)] * (x.ndim - 2))
        return constrain(padded.reshape(rows, -1, width, *x.shape[2:]).swapaxes(0, 1), WHOLE, ROWS, SLOTS)

    @jax.checkpoint
    def of_chunk(parts: list[Array]) -> Any:
        def zeros(*arguments: Array) -> Any:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))

        return jax.lax.cond(parts[0].any(), function, zeros, *parts[1:])

    def restored(chunks: Array) -> Array:
        by_slot = gather(chunks.swapaxes(0, 1).reshape(rows, -1), order.argsort(axis=1))
        return jnp.where(is_scored, by_slot, jnp.zeros_like(by_slot))

    return jax.tree.map(restored, jax.lax.map(of_chunk, [in_chunks(x) for x in (is_scored, *inputs)]))


def gather(field: Array, slots: Array) -> Array:
    """Takes from each row of the field the entries at that row's `slots`."""
    return jax.vmap(lambda row, index: row[index])(field, slots)
