"""Speculative decoding of a causal model: draft, verify, and roll the KV cache back.

A row's `start` is its newest token, which is not cached yet. A pass runs that token and the drafts after it. The next
pass trims the cache to the new `start`, and that is the whole rollback.

Every committed token is the model's own choice, drawn with the penalty and the random numbers that plain decoding would
use for that position. A draft that equals the choice lets the pass commit the next choice too.
Shapes: b rows, k drafts.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import DecodeState, Sequences, repeat_while, window
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.drafters.base import Drafter, sample_from
from blockzoo.generation.sampling import SamplingParams
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Schedule


class Speculation(NamedTuple):
    """The decoder's own state."""

    drafts: Array  # [b, k]: guesses for the positions after `start`
    drafter: Any  # the drafter's own state
    offered: Array  # [b, k]: how often a draft in each slot was up for verification
    accepted: Array  # [b, k]: and how often it was kept


@dataclass(frozen=True)
class SpeculativeDecoder:
    drafter: Drafter
    schedule: Schedule

    def room_after_end(self, model: LanguageModel) -> int:
        widest_pass = (1 + self.drafter.draft_count) * (1 + self.drafter.canvas_size)
        return 1 + self.drafter.draft_count + widest_pass

    def prefill(self, model: LanguageModel, sequences: Sequences, params: SamplingParams) -> DecodeState:
        state = BlockDecoder().prefill(model, sequences, params)
        zeros = jnp.zeros((len(sequences.start), self.drafter.draft_count), jnp.int32)
        return state._replace(own=Speculation(zeros, self.drafter.initial_state(state.sequences), zeros, zeros))

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """One fused pass, or else a pass that commits one token and drafts, and then one that verifies."""
        one_pass = partial(self._one_pass, model, params)
        if self.schedule == "fused":
            return one_pass(state, verifies=True, drafts=True)
        state, verify = one_pass(state, verifies=False, drafts=True), partial(one_pass, verifies=True, drafts=False)
        return repeat_while(lambda state: state.sequences.unfinished.any(), verify, state, at_most=1)

    def counters(self, state: DecodeState) -> dict[str, Array]:
        return {"offered": state.own.offered, "accepted": state.own.accepted}

    def _one_pass(
        self, model: LanguageModel, params: SamplingParams, state: DecodeState, *, verifies: bool, drafts: bool
    ) -> DecodeState:
        """Run the newest token, the drafts if the pass `verifies`, and a canvas after each of those if it `drafts`."""
        before, own, canvas_size = state.sequences, state.own, self.drafter.canvas_size
        width = 1 + self.drafter.draft_count * verifies  # the clean slots
        token_ids = jnp.concatenate([window(before.tokens, before.start, 1), own.drafts], axis=1)[:, :width]
        slots = Slots.at(before.start[:, None] + jnp.arange(width), block_size=1)
        following = slots.position + 1
        with_drafts = before.tokens.at[jnp.arange(len(token_ids))[:, None], slots.position].set(token_ids)
        if drafts and canvas_size:
            slots = slots.joined(Slots.at(following, block_size=1).draft_canvases(canvas_size))
        output = self.drafter.run(model, token_ids, slots, state.cache.trim(before.start))

        # A pass that does not verify has one canvas, whose logits come from the same matmul as the clean token's.
        logits = model.logits(output.hidden[:, : width if verifies else None])
        choices = sample_from(before.start + 1, logits[:, :width], before._replace(tokens=with_drafts), params)
        is_accepted = jnp.cumsum(token_ids[:, 1:] != choices[:, :-1], axis=1) == 0
        accepted = is_accepted.sum(axis=1)
        is_kept = (jnp.arange(width) <= accepted[:, None]) & before.unfinished[:, None]
        after = before.after_pass().commit(following, choices, is_kept)
        after = after._replace(start=before.start + is_kept.sum(axis=1))

        if verifies:
            # A draft is offered unless the answer ends before it. The first pass has no drafts yet.
            is_offered = (following[:, :-1] < after.end[:, None]) & (before.unfinished & (before.forwards > 0))[:, None]
            own = own._replace(offered=own.offered + is_offered, accepted=own.accepted + (is_offered & is_accepted))
        if drafts:
            canvas = window(output.hidden, width + accepted * canvas_size, canvas_size)  # after the last accepted draft
            canvas_logits = model.logits(canvas) if verifies else logits[:, 1:]
            guesses, drafter_state = self.drafter.draft(own.drafter, after, canvas_logits, params)
            own = own._replace(drafts=guesses, drafter=drafter_state)
        return DecodeState(after, output.cache, own)
