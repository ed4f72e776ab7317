"""Block decoding: each pass fills in some slots of a row's current block, which an unmasking rule picks.

Every pass writes its block into the KV cache, so the last pass over a block, once it holds no mask, leaves the cache
exact. Rows move from block to block at their own pace. Causal decoding is the case of blocks of one token, all seeds.
Shapes: b rows, s slots in a block, d hidden size.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import DecodeState, Sequences, repeat_while, window
from blockzoo.generation.sampling.sampler import SamplingParams, argmax, penalise, restrict, sample
from blockzoo.generation.sampling.unmasking import Rule, committed, left_to_right, softly_committed, threshold
from blockzoo.layers.cache import KVCache
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class BlockDecoder:
    """Its own state is `stale` [b]: the block before `start` is finished, but was cached while it still held masks."""

    rule: Rule = threshold
    # The rule judges each slot's likeliest token, and not the drawn one. What is committed is then a fair sample.
    picks_before_drawing: bool = False
    has_soft_threshold: bool = False  # in the place of the rule

    def room_after_end(self, model: LanguageModel) -> int:
        return 2 * model.grid.block_size  # the last block is always full, and the next one's seeds follow it

    def widest_pass(self, model: LanguageModel) -> int:
        return 2 * model.grid.block_size

    def begin(
        self, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
    ) -> tuple[Sequences, Array]:
        size, offset = model.grid
        if offset:  # the prompt's last whole block predicts the first seeds
            previous = sequences._replace(start=sequences.start - size)
            sequences = _unmask(self, model, previous, hidden, params)._replace(start=sequences.start)
        return sequences, jnp.zeros(len(sequences.start), bool)

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """One pass. If a row's previous block is stale, the pass covers that block too, and so makes it exact."""
        narrow, wide = (partial(_one_pass, self, model, params, blocks=blocks) for blocks in (1, 2))
        if model.grid.offset:  # a block with seeds gets a pass of its own once it is full, so none is ever stale
            return narrow(state)
        if not model.backend.has_free_loops:  # a branch would cost more than the wide pass does
            return wide(state)
        is_wide = (state.own & state.sequences.unfinished).any()
        state = repeat_while(lambda _: ~is_wide, narrow, state, at_most=1)
        return repeat_while(lambda _: is_wide, wide, state, at_most=1)

    def counters(self, own: Array) -> dict[str, Array]:
        return {}


def run_window(model: LanguageModel, tokens: Array, cache: KVCache, first: Array, width: int) -> ModelOutput:
    """A pass over `width` tokens from each row's position `first` [b] on. They replace the cache from there on."""
    slots = Slots.at(first[:, None] + jnp.arange(width), model.grid.block_size)
    return model.run(window(tokens, first, width), slots, cache.trim(first))


def prefill_chunk(model: LanguageModel) -> int:
    """The slots of one prefill pass: the backend's choice, in whole blocks."""
    return math.ceil(model.backend.prefill_chunk / model.grid.block_size) * model.grid.block_size


def reopened(model: LanguageModel, row: Sequences, position: int, end: int) -> tuple[Sequences, np.ndarray]:
    """One row and its own state, in NumPy, with the tokens from `position` on taken back. `end` is its request's."""
    assert model.diffusion
    (size, offset), is_open = model.grid, row.is_open | (np.arange(row.is_open.shape[1]) >= position)
    fields: dict[str, Any] = {
        "tokens": np.where(is_open, model.diffusion.mask_token_id, row.tokens),
        "is_open": is_open,
        "start": np.full_like(row.start, (position - offset) // size * size),
        "end": np.full_like(row.end, end),
    }
    return row._replace(**fields), np.zeros(1, bool)


def _one_pass(
    decoder: BlockDecoder, model: LanguageModel, params: SamplingParams, state: DecodeState, *, blocks: int
) -> DecodeState:
    """A pass over each row's current block, and with `blocks=2` over the one before it too."""
    (size, offset), before = model.grid, state.sequences
    first = jnp.maximum(before.start - (blocks - 1) * size, 0)
    output = run_window(model, before.tokens, state.cache, first, blocks * size)
    after = _unmask(decoder, model, before.after_pass(), window(output.hidden, before.start - first, size), params)
    return DecodeState(after, output.cache, own=(after.start > before.start) & (offset == 0))


def _unmask(
    decoder: BlockDecoder, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
) -> Sequences:
    """Commit tokens from the outputs [b, s, d] of each row's current block, and move on where it is finished."""
    size, offset = model.grid
    position = sequences.start[:, None] + offset + jnp.arange(size)  # of the token that each output predicts
    unchanged = model.logits(hidden)
    if model.diffusion:
        unchanged = unchanged.at[..., model.diffusion.mask_token_id].set(-jnp.inf)
    # The penalty counts what was committed before this pass, and confidence is taken after it.
    logits = penalise(params, restrict(params, unchanged, position), sequences.tokens, ~sequences.is_open[:, None])
    tokens = sample(params, logits, draw=sequences.forwards)

    is_open = jnp.take_along_axis(sequences.is_open, position, axis=1, mode="clip")
    is_open &= (position >= 0) & sequences.unfinished[:, None]
    is_kept, in_block = is_open, size - offset  # the other outputs predict the next block's seeds
    was_full = ~is_open[:, :in_block].any(axis=1)
    if in_block:
        judged = argmax(logits) if decoder.picks_before_drawing else tokens
        arguments = logits[:, :in_block], judged[:, :in_block], is_open[:, :in_block], params.unmask_number
        if decoder.has_soft_threshold:
            picked = softly_committed(*arguments, params.key, sequences.forwards)
        else:
            picked = committed(decoder.rule, *arguments)
        if params.allowed is not None:  # the host takes back what its grammar refuses, and all that follows it
            picked = jnp.where(params.allowed.known[:, None] > 0, committed(left_to_right, *arguments), picked)
        is_kept = jnp.where(was_full[:, None], is_open, jnp.pad(picked, [(0, 0), (0, offset)]))
    # Seeds are predicted by a pass over the full block. Without seeds, a row moves on as soon as its block fills up.
    moves_on = sequences.unfinished & (was_full if offset else (is_kept == is_open).all(axis=1))
    return sequences.commit(position, tokens, is_kept, unchanged)._replace(start=sequences.start + size * moves_on)
