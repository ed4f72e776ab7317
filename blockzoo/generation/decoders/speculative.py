"""Speculative decoding of a causal model: draft, verify, and roll the KV cache back.

A row's `start` is its newest token, which is not cached yet. A pass runs that token and the drafts after it. The next
pass trims the cache to the new `start`, and that is the whole rollback.

Every committed token is the model's own choice, drawn with the penalty and the random numbers that plain decoding would
use for that position. A draft that equals the choice lets the pass commit the next choice too.
Shapes: b rows, k drafts.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import DecodeState, Sequences, repeat_while, window
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.drafters.base import Drafter, SeparateDrafter, sample_from
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Schedule


class Pass(NamedTuple):
    """What one pass holds besides the newest token."""

    verifies: bool  # the drafts
    canvases: Literal["none", "last", "each"]  # after which of its clean tokens a canvas stands


PLAIN, DRAFT, VERIFY = Pass(False, "none"), Pass(False, "last"), Pass(True, "none")
TAIL, FUSED = Pass(True, "last"), Pass(True, "each")
_WIDEST: dict[Schedule, Pass] = {"plain": PLAIN, "separate": VERIFY, "tail": TAIL, "fused": FUSED}


class Speculation(NamedTuple):
    """The decoder's own state. It is the same under every schedule and count, so those can change between steps."""

    drafts: Array  # [b, k]: guesses for the positions after `start`
    ready: Array  # [b]: how many of them are guesses for the present `start`
    drafter: Any  # the drafter's own state
    offered: Array  # [b, k]: how often a draft in each slot was up for verification
    accepted: Array  # [b, k]: and how often it was kept


@dataclass(frozen=True)
class SpeculativeDecoder:
    drafter: Drafter
    schedule: Schedule
    limit: int | None = None  # on the drafts of a round, below the drafter's own count
    is_guided: bool = False  # a step is one pass over the drafts that it is given, so a grammar can know them

    @property
    def draft_count(self) -> int:
        return self.limit or self.drafter.draft_count

    def slots_in(self, kind: Pass) -> int:
        clean = 1 + self.draft_count * kind.verifies
        return clean + self._drafter.canvas_size * {"none": 0, "last": 1, "each": clean}[kind.canvases]

    def room_after_end(self, model: LanguageModel) -> int:
        own_block = self.drafter.block_size if isinstance(self.drafter, SeparateDrafter) else 0
        return 1 + self.draft_count + max(self.slots_in(_WIDEST[self.schedule]), own_block)

    def widest_pass(self, model: LanguageModel) -> int:
        return replace(self, limit=None).slots_in(FUSED)

    def guided(self, max_drafts: int) -> "SpeculativeDecoder":
        return replace(self, schedule="tail", limit=min(self.drafter.draft_count, max_drafts), is_guided=True)

    def begin(
        self, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
    ) -> tuple[Sequences, Speculation]:
        sequences, _ = BlockDecoder().begin(model, sequences, hidden, params)
        zeros = jnp.zeros((len(sequences.start), self.drafter.draft_count), jnp.int32)
        return sequences, Speculation(zeros, zeros[:, 0], self.drafter.initial_state(sequences), zeros, zeros)

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """One pass that verifies. Under `separate`, and `tail` without drafts, a narrow pass drafts first."""
        one_pass = partial(self._one_pass, model, params)
        if self.schedule != "plain" and isinstance(drafter := self._drafter, SeparateDrafter):

            def drafted(state: DecodeState) -> DecodeState:
                guesses, cache = drafter.draft_ahead(model, state.sequences, state.cache, params)
                drafts, ready = (
                    state.own.drafts.at[:, : self.draft_count].set(guesses),
                    state.own.ready + self.draft_count,
                )
                return DecodeState(state.sequences, cache, state.own._replace(drafts=drafts, ready=ready))

            return drafted(one_pass(VERIFY, state)) if self.is_guided else one_pass(VERIFY, drafted(state))
        if self.is_guided:
            return one_pass(TAIL if self.drafter.canvas_size else VERIFY, state)
        if self.schedule in ("plain", "fused"):
            return one_pass(_WIDEST[self.schedule], state)
        verify = partial(one_pass, _WIDEST[self.schedule])
        if self.schedule == "separate":
            state = one_pass(DRAFT, state)
        if not model.backend.has_free_loops:  # the branches below only save slots, and would cost more than those
            return verify(state)
        if self.schedule == "tail":
            has_drafts = (state.sequences.unfinished & (state.own.ready > 0)).any()
            state = repeat_while(lambda _: ~has_drafts, partial(one_pass, DRAFT), state, at_most=1)
        return repeat_while(lambda state: state.sequences.unfinished.any(), verify, state, at_most=1)

    def counters(self, own: Speculation) -> dict[str, Array]:
        return {"offered": own.offered, "accepted": own.accepted}

    @property
    def _drafter(self) -> Drafter:
        return replace(self.drafter, draft_count=self.draft_count)

    def _one_pass(self, model: LanguageModel, params: SamplingParams, kind: Pass, state: DecodeState) -> DecodeState:
        before, own, drafter = state.sequences, state.own, self._drafter
        count, canvas_size = drafter.draft_count * kind.verifies, drafter.canvas_size
        width, ready = 1 + count, jnp.minimum(own.ready, count)  # the clean slots, and the real drafts among them
        token_ids = jnp.concatenate([window(before.tokens, before.start, 1), own.drafts[:, :count]], axis=1)
        slots = Slots.at(before.start[:, None] + jnp.arange(width), block_size=1)
        following = slots.position + 1
        with_drafts = before.tokens.at[jnp.arange(len(token_ids))[:, None], slots.position].set(token_ids)
        if kind.canvases != "none" and canvas_size:
            first = following if kind.canvases == "each" else (before.start + ready + 1)[:, None]
            slots = slots.joined(Slots.at(first, block_size=1).draft_canvases(canvas_size))
        output = drafter.run(model, token_ids, slots, state.cache.trim(before.start))

        # A single canvas gets its logits from the same matmul as the clean tokens.
        logits = model.logits(output.hidden[:, : width if kind.canvases == "each" else None])
        choices = sample_from(before.start + 1, logits[:, :width], before._replace(tokens=with_drafts), params)
        is_draft = jnp.arange(count) < ready[:, None]
        is_accepted = is_draft & (jnp.cumsum(token_ids[:, 1:] != choices[:, :-1], axis=1) == 0)
        accepted = is_accepted.sum(axis=1)
        is_kept = (jnp.arange(width) <= accepted[:, None]) & before.unfinished[:, None]
        after = before.after_pass().commit(following, choices, is_kept, logits[:, :width])
        after = after._replace(start=before.start + is_kept.sum(axis=1))

        # A draft is offered unless the answer ends before it.
        is_offered = is_draft & (following[:, :-1] < after.end[:, None]) & before.unfinished[:, None]
        own = own._replace(
            ready=jnp.zeros_like(ready),
            offered=own.offered.at[:, :count].add(is_offered),
            accepted=own.accepted.at[:, :count].add(is_offered & is_accepted),
        )
        if kind.canvases == "none":
            return DecodeState(after, output.cache, own)
        if kind.canvases == "each":  # take the canvas after the last accepted draft
            canvas_logits = model.logits(window(output.hidden, width + accepted * canvas_size, canvas_size))
            fits = jnp.ones_like(ready, bool)
        else:  # the canvas stands after all the drafts, so it is of use only if all are accepted
            canvas_logits, fits = logits[:, width:], accepted == ready
        guesses, drafter_state = drafter.draft(own.drafter, after, canvas_logits, params)
        drafts = own.drafts.at[:, : drafter.draft_count].set(guesses)
        own = own._replace(drafts=drafts, ready=own.ready + fits * drafter.draft_count, drafter=drafter_state)
        return DecodeState(after, output.cache, own)
