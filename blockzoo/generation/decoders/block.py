"""Block decoding: each pass fills in the confident slots of a row's current block.

Every pass writes its block into the KV cache, so the last pass over a block, once it holds no mask, leaves the cache
exact. Rows move from block to block at their own pace. Causal decoding is the case of blocks of one token, all seeds.
Shapes: b rows, s slots in a block, d hidden size.
"""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import DecodeState, Sequences, repeat_while, window
from blockzoo.generation.sampling import SamplingParams, penalise, probability_of, sample
from blockzoo.layers.cache import KVCache
from blockzoo.layers.decoder import ModelOutput
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import current_mesh


@dataclass(frozen=True)
class BlockDecoder:
    """Its own state is `stale` [b]: the block before `start` is finished, but was cached while it still held masks."""

    def room_after_end(self, model: LanguageModel) -> int:
        return 2 * model.grid.block_size  # the last block is always full, and the next one's seeds follow it

    def prefill(
        self, model: LanguageModel, sequences: Sequences, params: SamplingParams, widest_pass: int = 0
    ) -> DecodeState:
        """`widest_pass` is that of another decoder which goes on from here."""
        size, offset = model.grid
        hidden, cache = _cache_prompts(model, sequences, widest_pass)
        if offset:  # the prompt's last whole block predicts the first seeds
            previous = sequences._replace(start=sequences.start - size)
            sequences = _unmask(model, previous, hidden, params)._replace(start=sequences.start)
        return DecodeState(sequences, cache, own=jnp.zeros(len(sequences.start), bool))

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """One pass. If a row's previous block is stale, the pass covers that block too, and so makes it exact."""
        narrow, wide = (partial(_one_pass, model, params, blocks=blocks) for blocks in (1, 2))
        if model.grid.offset:  # a block with seeds gets a pass of its own once it is full, so none is ever stale
            return narrow(state)
        is_wide = (state.own & state.sequences.unfinished).any()
        state = repeat_while(lambda _: ~is_wide, narrow, state, at_most=1)
        return repeat_while(lambda _: is_wide, wide, state, at_most=1)

    def counters(self, state: DecodeState) -> dict[str, Array]:
        return {}


def run_window(model: LanguageModel, tokens: Array, cache: KVCache, first: Array, width: int) -> ModelOutput:
    """A pass over `width` tokens from each row's position `first` [b] on. They replace the cache from there on."""
    slots = Slots.at(first[:, None] + jnp.arange(width), model.grid.block_size)
    return model.run(window(tokens, first, width), slots, cache.trim(first))


def prefill_chunk(model: LanguageModel) -> int:
    """The slots of one prefill pass: the backend's choice, in whole blocks."""
    return math.ceil(model.backend.prefill_chunk / model.grid.block_size) * model.grid.block_size


def _cache_prompts(model: LanguageModel, sequences: Sequences, widest_pass: int) -> tuple[Array, KVCache]:
    """The outputs [b, s, d] of each prompt's last whole block, and a cache that holds all its whole blocks.

    Prompts go through in chunks, so no prompt's length is compiled in. Rows go in groups, and a group stops at the end
    of its own longest prompt. A shorter one repeats its last chunk, since going on would overwrite a window's entries.
    """
    size, width, (batch_size, capacity) = model.grid.block_size, prefill_chunk(model), sequences.tokens.shape
    most_rows = None if current_mesh() else model.backend.prefill_rows  # a mesh splits the rows itself
    group_size = math.gcd(batch_size, most_rows or batch_size)

    def empty(rows: int) -> tuple[Array, KVCache]:
        hidden = jnp.zeros((rows, size, model.config.hidden_size), model.backend.compute_dtype)
        return hidden, model.allocate_cache(rows, capacity, overhang=max(width + size, widest_pass))

    def cache_group(tokens: Array, start: Array) -> tuple[Array, KVCache]:
        def add_chunk(index: Array, carry: tuple[Array, KVCache]) -> tuple[Array, KVCache]:
            first = jnp.minimum(index, jnp.maximum(start - 1, 0) // width) * width
            output = run_window(model, tokens, carry[1], first, width)
            last_block = window(output.hidden, jnp.maximum(start - size - first, 0), size).astype(carry[0].dtype)
            return jnp.where((start - size >= first)[:, None, None], last_block, carry[0]), output.cache

        return jax.lax.fori_loop(0, -(-start.max() // width), add_chunk, empty(len(start)))

    def add_group(index: Array, carry: tuple[Array, KVCache]) -> tuple[Array, KVCache]:
        own_rows = jnp.arange(group_size)
        rows = index * group_size + own_rows
        hidden, cache = cache_group(sequences.tokens[rows], sequences.start[rows])
        return carry[0].at[rows].set(hidden), carry[1].copy_rows(cache, own_rows, rows)

    if group_size == batch_size:
        return cache_group(sequences.tokens, sequences.start)
    return jax.lax.fori_loop(0, batch_size // group_size, add_group, empty(batch_size))


def _one_pass(model: LanguageModel, params: SamplingParams, state: DecodeState, *, blocks: int) -> DecodeState:
    """A pass over each row's current block, and with `blocks=2` over the one before it too."""
    (size, offset), before = model.grid, state.sequences
    first = jnp.maximum(before.start - (blocks - 1) * size, 0)
    output = run_window(model, before.tokens, state.cache, first, blocks * size)
    after = _unmask(model, before.after_pass(), window(output.hidden, before.start - first, size), params)
    return DecodeState(after, output.cache, own=(after.start > before.start) & (offset == 0))


def _unmask(model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams) -> Sequences:
    """Commit tokens from the outputs [b, s, d] of each row's current block, and move on where it is finished."""
    size, offset = model.grid
    logits = model.logits(hidden)
    if model.diffusion:
        logits = logits.at[..., model.diffusion.mask_token_id].set(-jnp.inf)
    # The penalty counts what was committed before this pass, and confidence is taken after it.
    logits = penalise(params, logits, sequences.tokens, ~sequences.is_open[:, None])
    tokens = sample(params, logits, draw=sequences.forwards)

    position = sequences.start[:, None] + offset + jnp.arange(size)  # of the token that each output predicts
    in_block = jnp.arange(size) + offset < size  # the other outputs predict the next block's seeds
    is_open = jnp.take_along_axis(sequences.is_open, position, axis=1, mode="clip")
    is_open &= (position >= 0) & sequences.unfinished[:, None]
    was_full = ~(is_open & in_block).any(axis=1)
    confident = _confident(probability_of(tokens, logits), is_open & in_block, params.threshold)
    is_kept = jnp.where(was_full[:, None], is_open, confident)
    # Seeds are predicted by a pass over the full block. Without seeds, a row moves on as soon as its block fills up.
    moves_on = sequences.unfinished & (was_full if offset else (is_kept == is_open).all(axis=1))
    return sequences.commit(position, tokens, is_kept)._replace(start=sequences.start + size * moves_on)


def _confident(confidence: Array, is_open: Array, threshold: Array) -> Array:
    """[b, s]: the open slots whose confidence reaches the threshold, and always the most confident one."""
    is_best = jnp.arange(is_open.shape[1]) == jnp.where(is_open, confidence, -1).argmax(axis=1, keepdims=True)
    return is_open & (is_best | (confidence >= threshold[:, None]))
