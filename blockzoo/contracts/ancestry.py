"""Which slot comes after which, for layers that read from left to right, and for trees of drafts.

A slot's ancestors are the slots at earlier positions that it sees, and its parent is the last of them. That is the slot
before it in its canvas, or else the last clean token that it sees. An example's first token has none, nor has padding.
"""

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import CLEAN, PADDING, Slots

NONE = -1  # the index of a parent that does not exist


def ancestors(slots: Slots, others: Slots) -> Array:
    """[..., slots, others]: which of the `others` are ancestors of each slot."""
    is_earlier = others.position[..., None, :] < slots.position[..., :, None]
    return slots.sees_unless_padding(others) & is_earlier


def reading_order(row: Slots) -> Array:
    """[length]: the indices of one row's slots, by example and position, with each canvas right after its parent.

    In this order, a slot's parent is the slot before it or the last clean one before it. The row may hold no tree.
    """
    return jnp.lexsort((row.position, row.canvas, row.canvas == CLEAN, row.block, row.example))


def predecessors(ordered: Slots) -> Array:
    """[length, 2]: in a row that is in reading order, the slot before each and the last clean one before it."""
    before = jnp.arange(len(ordered.canvas)) - 1
    return jnp.stack([before, jax.lax.cummax(jnp.where(ordered.canvas[before] == CLEAN, before, NONE))], axis=1)


def taken(row: Slots, index: Array) -> Slots:
    """One row's slots at `index`. NONE gives padding."""
    slots = Slots(*(field[index] for field in row))
    return slots._replace(example=jnp.where(index == NONE, PADDING, slots.example))


def parents(row: Slots) -> Array:
    """[length]: the index of each slot's parent in one row, or NONE."""
    order = reading_order(row)
    ordered = taken(row, order)
    candidates = predecessors(ordered)
    is_ancestor = ancestors(taken(row, order[:, None]), taken(ordered, candidates))[:, 0]
    nearest = jnp.where(is_ancestor, candidates, NONE).max(axis=1)
    return jnp.zeros_like(order).at[order].set(jnp.where(nearest == NONE, NONE, order[nearest]))


def tree_slots(start: Array, parent: Array) -> Slots:
    """The slots of a tree of drafts, whose root is at position `start` [batch]. A node sees only its own ancestors.

    `parent` [batch, nodes] has NONE for node 0, the root, and for each other node the index of an earlier one.
    Blocks count up in depth-first order, so a node's descendants are a range of blocks. They count in twos, which
    leaves the block after each node to a draft canvas.
    """
    node = jnp.arange(parent.shape[1])
    on_path = (parent[..., None] == node) | (node[:, None] == node)  # [batch, i, j]: j is i or an ancestor of i
    for _ in range((len(node) - 1).bit_length()):
        on_path = (on_path[..., None] & on_path[:, None]).any(axis=2)
    size = on_path.sum(axis=1)  # of each node's subtree
    is_elder_sibling = (parent[..., None] == parent[:, None]) & (node < node[:, None])
    after_parent = 1 + (is_elder_sibling * size[:, None]).sum(axis=2)
    block = start[:, None] + 2 * ((on_path * after_parent[:, None]).sum(axis=2) - 1)
    last_block = block + 2 * size - 1
    return Slots(jnp.zeros_like(block), start[:, None] + on_path.sum(axis=2) - 1, block, -last_block)
