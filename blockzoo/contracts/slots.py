"""The per-token fields that define the attention mask, and which output predicts which token.

A slot is one index along the length of a batch. It differs from a position, since a packed row holds several examples,
and a canvas (a masked copy of a block) repeats the positions of clean tokens. See docs/internals/concepts.md.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

PADDING = -1  # the value of `example` in a padding slot
CLEAN = 0  # the value of `canvas` in a slot that is not part of a canvas
_CAUSAL = 1 << 24  # added to `canvas` by `as_causal`


class Slots(NamedTuple):
    """Each field is an integer array, [batch, length]. The order of slots in a row carries no meaning."""

    example: Array  # which of the row's packed examples the slot belongs to
    position: Array  # within the example, from 0; RoPE uses it
    block: Array  # position // block_size; for a draft canvas, the block of its first slot
    # Which of the example's canvases the slot belongs to, from 1, or CLEAN. A node of a tree of drafts is a clean token
    # that only the blocks up to some last one see, and has minus that block here: see `ancestry.tree_slots`.
    canvas: Array

    @classmethod
    def at(cls, position: Array, block_size: int) -> "Slots":
        """The slots of clean tokens at `position` [batch, length], with one example in each row."""
        return cls(jnp.zeros_like(position), position, position // block_size, jnp.full_like(position, CLEAN))

    def sees(self, keys: "Slots", window: int | None = None) -> Array:
        """The attention mask, [batch, queries, keys], with these slots as the queries.

        Within its example, a query sees the clean tokens of earlier blocks, and its own block in its own canvas.
        So every slot sees itself, even padding, and no softmax is taken over zero keys.
        A `window` hides the keys that lie that many positions back, or more. Later slots of a block stay visible.
        """
        query = Slots(*(field[..., :, None] for field in self))
        key = Slots(*(field[..., None, :] for field in keys))
        history = (key.block < query.block) & ((key.canvas == CLEAN) | (query.block <= -key.canvas))
        own_block = (key.canvas == query.canvas) & (key.block == query.block)
        own_block &= (query.canvas < _CAUSAL) | (key.position <= query.position)
        visible = (key.example == query.example) & (history | own_block)
        return visible if window is None else visible & (query.position - key.position < window)

    def sees_unless_padding(self, keys: "Slots", window: int | None = None) -> Array:
        """As `sees`, but padding sees nothing. It is for kernels that then give it zeros, and skip its work."""
        return self.sees(keys, window) & (self.example != PADDING)[..., None]

    def joined(self, others: "Slots") -> "Slots":
        return Slots(*(jnp.concatenate(pair, axis=1) for pair in zip(self, others, strict=True)))

    def draft_canvases(self, size: int) -> "Slots":
        """[batch, length * size]: for each of these causal slots, a draft canvas that starts at its position.

        A canvas sees itself and the clean tokens before that position.
        """
        example, position, block, _ = (jnp.repeat(field, size, axis=1) for field in self)
        index = jnp.broadcast_to(jnp.arange(example.shape[1]), example.shape)
        return Slots(example, position + index % size, block, CLEAN + 1 + index // size)

    def as_causal(self) -> "Slots":
        """These canvas slots, with none seeing a later position of its canvas."""
        return self._replace(canvas=self.canvas + _CAUSAL)

    def padded(self, multiple: int) -> "Slots":
        """A copy with padding added until the length is a multiple of `multiple`."""
        extra = [(0, 0), (0, -self.example.shape[1] % multiple)]
        return Slots(jnp.pad(self.example, extra, constant_values=PADDING), *(jnp.pad(x, extra) for x in self[1:]))


def source_slots(slots: Slots, offset: int) -> Array:
    """[batch, length]: for each slot, the index in its row of the output that predicts its token.

    That is the slot `offset` positions back in the same canvas. Where the canvas does not reach that far, it is the
    example's clean slot at that position. The result is meaningless for positions below `offset`.
    """

    def in_row(row: Slots) -> Array:
        # In this order, each example has its clean tokens first, from position 0, and then each of its canvases.
        order = jnp.lexsort((row.position, row.canvas, row.example))
        example, position, _, canvas = (field[order] for field in row)
        behind = jnp.arange(len(order)) - offset
        same_canvas = (behind >= 0) & (example[behind] == example) & (canvas[behind] == canvas)
        clean = jnp.searchsorted(example, example) + position - offset
        return jnp.zeros_like(order).at[order].set(order[jnp.where(same_canvas, behind, clean)])

    return jax.vmap(in_row)(slots)


def within_canvases(function: Callable[[Array], Array], values: Array, slots: Slots, block_size: int) -> Array:
    """Applies a function of [canvases, block_size] to values [batch, length]. Slots outside a canvas get 0."""

    def in_row(values: Array, row: Slots) -> Array:
        in_canvas = (row.canvas != CLEAN) & (row.example != PADDING)
        order = jnp.lexsort((row.position, row.canvas, row.example, ~in_canvas))  # whole canvases, and then the rest
        results = function(jnp.pad(values[order], (0, -len(order) % block_size)).reshape(-1, block_size))
        return jnp.where(in_canvas, results.ravel()[order.argsort()], 0)

    return jax.vmap(in_row)(values, slots)


def following_slots(slots: Slots, starts: Array, count: int) -> Array:
    """[batch, n, count]: for each slot index in `starts` [batch, n], the indices of `count` consecutive positions.

    The first is the start itself. Past the end of its example, the index is -1. All slots must be clean.
    """

    def in_row(row: Slots, starts: Array) -> Array:
        order = jnp.lexsort((row.position, row.example))
        ranks = jnp.argsort(order)[starts, None] + jnp.arange(count)
        return jnp.where(
            (ranks < len(order)) & (row.example[order[ranks]] == row.example[starts, None]), order[ranks], -1
        )

    return jax.vmap(in_row)(slots, starts)
