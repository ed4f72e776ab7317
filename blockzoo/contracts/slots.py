"""Per-token fields that say who sees whom, and which output predicts which token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

PADDING = -1  # the example of a slot that holds no token
CLEAN = 0  # the canvas of a slot that is in none


class Slots(NamedTuple):
    """Each field is an integer array, [batch, length]. The order of slots in a row carries no meaning."""

    example: Array
    position: Array
    block: Array
    canvas: Array

    @classmethod
    def at(cls, position: Array, block_size: int) -> "Slots":
        """Clean tokens, one example a row."""
        return cls(jnp.zeros_like(position), position, position // block_size, jnp.full_like(position, CLEAN))

    def sees(self, keys: "Slots") -> Array:
        """[batch, queries, keys]. Every slot sees itself, padding too, so no softmax is over nothing."""
        query = Slots(*(field[:, :, None] for field in self))
        key = Slots(*(field[:, None, :] for field in keys))
        history = (key.canvas == CLEAN) & (key.block < query.block)
        own_block = (key.canvas == query.canvas) & (key.block == query.block)
        return (key.example == query.example) & (history | own_block)

    def joined(self, others: "Slots") -> "Slots":
        return Slots(*(jnp.concatenate(pair, axis=1) for pair in zip(self, others, strict=True)))

    def draft_canvases(self, size: int) -> "Slots":
        """[batch, length * size]: a canvas from each of these causal slots on. It sees only what is before that."""
        example, position, block, _ = (jnp.repeat(field, size, axis=1) for field in self)
        index = jnp.broadcast_to(jnp.arange(example.shape[1]), example.shape)
        return Slots(example, position + index % size, block, CLEAN + 1 + index // size)

    def padded(self, multiple: int) -> "Slots":
        extra = [(0, 0), (0, -self.example.shape[1] % multiple)]
        return Slots(jnp.pad(self.example, extra, constant_values=PADDING), *(jnp.pad(x, extra) for x in self[1:]))


def source_slots(slots: Slots, offset: int) -> Array:
    """[batch, length]: for each slot, the index in its row of the output that predicts its token.

    That is the slot `offset` positions back in the same canvas. Where the canvas does not reach that far, it is the
    example's clean slot at that position. The result is meaningless for positions below `offset`.
    """

    def in_row(row: Slots) -> Array:
        # Sorted, an example is its clean tokens from position 0, then each of its canvases.
        order = jnp.lexsort((row.position, row.canvas, row.example))
        example, position, _, canvas = (field[order] for field in row)
        behind = jnp.arange(len(order)) - offset
        same_canvas = (behind >= 0) & (example[behind] == example) & (canvas[behind] == canvas)
        clean = jnp.searchsorted(example, example) + position - offset
        return jnp.zeros_like(order).at[order].set(order[jnp.where(same_canvas, behind, clean)])

    return jax.vmap(in_row)(slots)


def following_slots(slots: Slots, starts: Array, count: int) -> Array:
    """[batch, n, count]: the index of each of starts [batch, n] and of the next slots by position; -1 past its example.

    All slots must be clean.
    """

    def in_row(row: Slots, starts: Array) -> Array:
        order = jnp.lexsort((row.position, row.example))
        ranks = jnp.argsort(order)[starts, None] + jnp.arange(count)
        return jnp.where(
            (ranks < len(order)) & (row.example[order[ranks]] == row.example[starts, None]), order[ranks], -1
        )

    return jax.vmap(in_row)(slots, starts)
