"""Paged attention: a row's keys and values lie in pages of a shared pool, which its page table lists.

Shapes: b rows, n pages of a row, p entries of a page, h key-value heads, d features.
"""

from typing import NamedTuple

import jax.numpy as jnp
from einops import rearrange
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention.dense import dense


class PagedStates(NamedTuple):
    # The key is [pages, h, d, p], which is how attention reads it. The value and any others are [pages, h, p, d].
    states: tuple[Array, ...]
    table: Array  # [b, n]; a number past the pool stands for no page
    filled: Array  # [b]: the entries that each row has written

    def gathered(self) -> tuple[Array, ...]:
        """Each of the states as [b, h, n * p, d], with zeros past a row's filled entries.

        Those entries hold whatever their page held before, and a NaN would spread even at a weight of zero.
        """
        key, *others = (pages.at[self.table].get(mode="clip") for pages in self.states)
        joined = [rearrange(key, "b n h d p -> b h d (n p)").mT]
        joined += [rearrange(pages, "b n h p d -> b h (n p) d") for pages in others]
        is_filled = jnp.arange(joined[0].shape[2]) < self.filled[:, None]
        return tuple(jnp.where(is_filled[:, None, :, None], states, 0) for states in joined)


def gathered_attention(
    query: Array, pages: PagedStates, queries: Slots, keys: Slots, window: int | None, sinks: Array | None
) -> Array:
    """Dense attention on a copy of each row's pages. Decoding has few queries, so all scores fit at once."""
    key, value = pages.gathered()
    return dense(query, key, value, queries, keys, window, sinks)
