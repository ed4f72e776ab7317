"""The compiled part of generation: a prefill, then passes over each row's current block.

Every pass writes its block into the cache, so the last pass over a block, once it holds no mask, leaves it exact.
Rows move from block to block at their own pace. Causal decoding is the case of blocks of one token, all seeds.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.sampling import Policy
from blockzoo.layers.cache import Cache
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import HEADS, ROWS
from blockzoo.sharding.specs import constrain


class Rows(NamedTuple):
    """Each field leads with the batch axis."""

    tokens: Array  # [batch, capacity], by position; the mask token where open
    is_open: Array  # [batch, capacity]
    start: Array  # of the current block
    end: Array  # of the output: the length asked for, or just past the first stop token
    stale: Array  # the block before `start` is finished, but was cached while it still held masks
    forwards: Array
    key: Array
    prompt_length: Array
    offered: Array  # [batch, draft slots]: how often a draft in that slot was up for verification
    accepted: Array  # and how often it was kept

    @property
    def unfinished(self) -> Array:
        return (self.is_open & (np.arange(self.is_open.shape[-1]) < self.end[..., None])).any(-1)


class Decoding(NamedTuple):
    rows: Rows
    stored: tuple  # the layers of the cache


class Rules(NamedTuple):
    policy: Policy
    stop_ids: Array


@partial(jax.jit, static_argnums=(0, 4, 5))
def prefill(graph: nnx.GraphDef, state: nnx.State, rows: Rows, rules: Rules, width: int, group: int) -> Decoding:
    """Cache the prompts' whole blocks, `group` rows and `width` positions at a time.

    No prompt's length is compiled in, and a group stops at the end of its own longest prompt. What lands in the cache
    from a row's `start` on is written again later, and unseen until then.
    """
    model = nnx.merge(graph, state)
    size, offset = model.grid
    previous = rows._replace(start=rows.start - size)  # the prompt's last whole block, which gives the first seeds

    def run_group(rows: Rows) -> tuple[Array, tuple]:
        def run_chunk(index: Array, carry: tuple[Array, tuple]) -> tuple[Array, tuple]:
            first = jnp.full_like(rows.start, index * width)
            hidden, stored = run_window(model, rows.tokens, carry[1], first, width)
            last_block = window(hidden, jnp.maximum(rows.start - first, 0), size)
            return jnp.where((rows.start >= first)[:, None, None], last_block, carry[0]), stored

        shapes = jax.eval_shape(lambda: run_window(model, rows.tokens, (), rows.start, size))
        empty = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        return jax.lax.fori_loop(0, -(-(rows.start.max() + size) // width), run_chunk, empty)

    if group == len(rows.start):
        hidden, stored = run_group(previous)
    else:
        groups = jax.tree.map(lambda field: field.reshape(len(field) // group, group, *field.shape[1:]), previous)
        hidden, stored = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.lax.map(run_group, groups))
    return placed(_commit(model, previous, hidden, rules)._replace(start=rows.start) if offset else rows, stored)


@partial(jax.jit, static_argnums=(0, 5), donate_argnums=2)
def advance(
    graph: nnx.GraphDef, state: nnx.State, decoding: Decoding, rules: Rules, max_passes: Array, wide: bool
) -> Decoding:
    """Make passes of one width, until all rows are finished or the other width is needed.

    A wide pass takes in the block before too, and so makes a stale block exact while it starts on the next one.
    """
    model = nnx.merge(graph, state)
    size = model.grid.block_size

    def goes_on(carry: tuple[Array, Decoding]) -> Array:
        passes, (rows, _) = carry
        return (passes < max_passes) & rows.unfinished.any() & (needs_wide_pass(rows) == wide)

    def one_pass(carry: tuple[Array, Decoding]) -> tuple[Array, Decoding]:
        passes, decoding = carry
        rows = decoding.rows
        first = jnp.maximum(rows.start - size, 0) if wide else rows.start
        hidden, stored = run_window(model, rows.tokens, decoding.stored, first, 2 * size if wide else size)
        rows = rows._replace(forwards=rows.forwards + rows.unfinished)
        return passes + 1, Decoding(_commit(model, rows, window(hidden, rows.start - first, size), rules), stored)

    return placed(*jax.lax.while_loop(goes_on, one_pass, (jnp.int32(0), decoding))[1])


def needs_wide_pass(rows: Rows) -> Array:
    return (rows.stale & rows.unfinished).any()


def run_window(model: LanguageModel, tokens: Array, stored: tuple, first: Array, width: int) -> tuple[Array, tuple]:
    """The outputs of `width` tokens from each row's position `first` on, and the cache with them in it."""
    size = model.grid.block_size
    keys = Slots.at(jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), size)
    queries = Slots.at(first[:, None] + jnp.arange(width), size)
    result = model.run(window(tokens, first, width), queries, Cache(keys, first, stored))
    return result.hidden, result.stored


def placed(rows: Rows, stored: tuple) -> Decoding:
    """On a mesh, one call's result must lie where the next call expects it."""
    return Decoding(jax.tree.map(constrain, rows), jax.tree.map(lambda x: constrain(x, ROWS, HEADS), stored))


def _commit(model: LanguageModel, rows: Rows, hidden: Array, rules: Rules) -> Rows:
    """Write tokens from the outputs [batch, block_size, hidden_size] of each row's current block."""
    size, offset = model.grid
    logits = model.logits(hidden)
    if model.diffusion:
        logits = logits.at[..., model.diffusion.mask_token_id].set(-jnp.inf)

    def in_row(row: Rows, logits: Array) -> Rows:
        position = row.start + offset + jnp.arange(size)  # that each output predicts
        in_block = position < row.start + size  # the others are the next block's seeds
        is_open = row.is_open[position] & (position >= 0) & row.unfinished
        was_full = ~(is_open & in_block).any()
        tokens, confidence = rules.policy.propose(logits, jax.random.fold_in(row.key, row.forwards))
        chosen = jnp.where(was_full, is_open, rules.policy.select(confidence, is_open & in_block))
        stops = chosen & jnp.isin(tokens, rules.stop_ids)
        # Seeds need a pass over the full block. Without seeds, that pass is shared with the next block.
        moves_on = row.unfinished & (was_full if offset else (chosen == is_open).all())
        return row._replace(
            tokens=row.tokens.at[position].set(jnp.where(chosen, tokens, row.tokens[position])),
            is_open=row.is_open.at[position].set(row.is_open[position] & ~chosen),
            start=row.start + size * moves_on,
            end=jnp.minimum(row.end, jnp.where(stops, position + 1, row.end).min()),
            stale=moves_on & (offset == 0),
        )

    return jax.vmap(in_row)(rows, logits)


def window(x: Array, first: Array, width: int) -> Array:
    return jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, width))(x, first)
