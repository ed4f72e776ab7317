"""Block decoding: each pass fills in some slots of a row's current block, which an unmasking rule picks.

A block is committed to the KV cache by a pass in which it holds no mask. Under a contract with seeds, that pass also
predicts the next block's seeds. Otherwise the row moves on at once, and its next pass covers both blocks. Rows move at
their own pace. Causal decoding is the case of blocks of one token, all seeds.
Shapes: b rows, s slots in a block, d hidden size.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts.settings import Grid
from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.generation.decoders.base import DecodeState, RowState, Sequences, repeat_while, window
from blockzoo.generation.sampling.grammar import MAX_MASKS, Constraint
from blockzoo.generation.sampling.sampler import SamplingParams, argmax, penalise, restrict, sample
from blockzoo.generation.sampling.unmasking import Rule, committed, left_to_right, softly_committed, threshold
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class BlockDecoder:
    rule: Rule = threshold
    # The rule judges each slot's likeliest token, and not the drawn one. What is committed is then a fair sample.
    picks_before_drawing: bool = False
    has_soft_threshold: bool = False  # in the place of the rule

    def room(self, grid: Grid) -> int:
        return 2 * grid.block_size

    def slots(self, grid: Grid) -> int:
        return grid.block_size * (1 if grid.offset else 2)

    def begin(
        self, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
    ) -> tuple[Sequences, None]:
        size, offset = model.grid
        if offset:  # the prompt's last whole block predicts the first seeds
            previous = sequences._replace(start=sequences.start - size)
            sequences = _unmask(self, model, previous, hidden, params)._replace(start=sequences.start)
        return sequences, None

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        narrow, wide = (partial(_one_pass, self, model, params, blocks=blocks) for blocks in (1, 2))
        if model.grid.offset:
            return narrow(state)
        if not model.backend.has_free_loops:  # a branch would cost more than the wide pass does
            return wide(state)
        is_wide = ((state.cache.length < state.sequences.start) & state.sequences.unfinished).any()
        state = repeat_while(lambda _: ~is_wide, narrow, state, at_most=1)
        return repeat_while(lambda _: is_wide, wide, state, at_most=1)

    def look_ahead(self, grid: Grid, constraint: Constraint, decoder_state: None) -> tuple[np.ndarray, None]:
        return constraint.look_ahead([], min(grid.block_size, MAX_MASKS) - 1)[1], None


def run_next(model: LanguageModel, token_ids: Array, cache: KVCache, is_real: Array | bool = True) -> ModelOutput:
    """A pass over the clean tokens [b, n] that follow each row's committed ones. Padding may come after them."""
    slots = Slots.at(cache.length[:, None] + jnp.arange(token_ids.shape[1]), model.grid.block_size)
    is_real &= cache.addresses.rows[:, None] < cache.layout.size.rows
    return model.run(token_ids, slots._replace(example=jnp.where(is_real, slots.example, PADDING)), cache)


def reopened(model: LanguageModel, row: RowState, position: int, end: int) -> RowState:
    """One row, on the host, with the tokens from `position` on taken back. `end` is its request's."""
    assert model.diffusion
    size, offset = model.grid
    sequences = row.sequences
    is_open = sequences.is_open | (np.arange(sequences.is_open.shape[1]) >= position)
    start = np.full_like(sequences.start, (position - offset) // size * size)
    tokens = np.where(is_open, model.diffusion.mask_token_id, sequences.tokens)
    fields: dict[str, Any] = {"tokens": tokens, "is_open": is_open, "start": start, "end": np.full_like(start, end)}
    length: Any = np.minimum(row.length, start)
    return RowState(sequences._replace(**fields), length, None)


def _one_pass(
    decoder: BlockDecoder, model: LanguageModel, params: SamplingParams, state: DecodeState, *, blocks: int
) -> DecodeState:
    """A pass over the `blocks` after each row's committed ones. The row's current block is the first or the second."""
    size, offset = model.grid
    before = state.sequences
    first = state.cache.length
    output = run_next(model, window(before.tokens, first, blocks * size), state.cache)
    after = _unmask(decoder, model, before.after_pass(), window(output.hidden, before.start - first, size), params)
    unmasked_until = after.start if offset else before.start  # in this pass's inputs
    is_final = first[:, None] + jnp.arange(size) < unmasked_until[:, None]
    return DecodeState(after, output.cache.commit(is_final), None)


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
    allowed = restrict(params, unchanged, position)
    logits = penalise(params, allowed, sequences.tokens, ~sequences.is_open[:, None], sequences.prompt_length)
    tokens = sample(params, logits, draw=sequences.forwards)

    is_open = jnp.take_along_axis(sequences.is_open, position, axis=1, mode="clip")
    is_open &= (position >= 0) & sequences.unfinished[:, None]
    is_kept = is_open
    in_block = size - offset  # the other outputs predict the next block's seeds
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
    return sequences.written(position, tokens, is_kept, unchanged)._replace(start=sequences.start + size * moves_on)
