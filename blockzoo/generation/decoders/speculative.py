"""Speculative decoding of a causal model: draft, verify, and commit what was accepted.

A row's `start` is its newest token, which is not cached yet. A pass runs that token and the drafts after it.

Every written token is the model's own choice, drawn with the penalty and the random numbers that plain decoding would
use for that position. A draft that equals the choice lets the pass write the next choice too.
Shapes: b rows, k drafts.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts.settings import CAUSAL, Grid
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import DecodeState, Sequences, repeat_while, window
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.drafters.base import Drafter, sample_from
from blockzoo.generation.sampling.grammar import MAX_MASKS, Constraint
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Schedule


class Pass(NamedTuple):
    """What one pass holds besides the newest token."""

    verifies: bool  # the drafts
    canvases: Literal["none", "last", "each"]  # after which of its clean tokens a canvas stands


PLAIN = Pass(False, "none")
DRAFT = Pass(False, "last")
VERIFY = Pass(True, "none")
TAIL = Pass(True, "last")
FUSED = Pass(True, "each")
_WIDEST: dict[Schedule, Pass] = {"plain": PLAIN, "separate": VERIFY, "tail": TAIL, "fused": FUSED}
NARROW_COUNTS = (1, 3, 7)  # of drafts. With the newest token, they give the widths that kernels are quickest at.


class Speculation(NamedTuple):
    """The decoder's state. It is the same under every schedule and count, so those can change between steps."""

    drafts: Array  # [b, k]: guesses for the positions after `start`
    ready: Array  # [b]: how many of them are guesses for the present `start`
    drafter_state: Any
    offered: Array  # [b, k]: how often a draft in each slot was up for verification
    accepted: Array  # [b, k]: and how often it was kept

    def with_drafts(self, guesses: Array, is_valid: Array | bool = True) -> "Speculation":
        count = guesses.shape[1]
        ready = jnp.full_like(self.ready, count) * is_valid
        return self._replace(drafts=self.drafts.at[:, :count].set(guesses), ready=ready)


@dataclass(frozen=True)
class SpeculativeDecoder:
    drafter: Drafter
    schedule: Schedule
    limit: int | None = None  # on the drafts of a round, below the drafter's own count
    is_guided: bool = False  # a step is one pass over the drafts that it is given, so a grammar can know them
    shortens: bool = False  # each pass verifies only as many drafts as the drafter's confidence says will pay

    @property
    def draft_count(self) -> int:
        return self.limit or self.drafter.draft_count

    def chain(self) -> "SpeculativeDecoder":
        """The decoder that verifies one draft for each slot."""
        return self

    def guided(self) -> "SpeculativeDecoder":
        """The decoder for a batch with a grammar. A guided `plain` verifies only the tokens that are forced."""
        schedule: Schedule = "plain" if self.schedule == "plain" else "tail"
        return replace(
            self, schedule=schedule, limit=min(self.draft_count, MAX_MASKS - 1), is_guided=True, shortens=False
        )

    def room(self, grid: Grid) -> int:
        return 1 + self.draft_count + max(self.slots(grid), self.drafter.own_slots)

    def slots(self, grid: Grid) -> int:
        kind = self._widest
        clean = 1 + self.draft_count * kind.verifies
        return clean + self._drafter.canvas_size * {"none": 0, "last": 1, "each": clean}[kind.canvases]

    def tokens_a_pass(self, accepted: Any) -> Any:
        """If so many drafts of a round are accepted. A pass that only drafts writes a token too."""
        drafting_passes = self.chain().schedule == "separate" and not self.drafter.own_slots
        return 1 + accepted / (1 + drafting_passes)

    def cost(self, ridge_slots: int, rows: int, unverified: float = 0) -> float:
        """A step's time in plain passes, if it leaves so many of each row's drafts `unverified`.

        A pass of n slots is taken to cost `ridge_slots + n`: it reads the weights, and computes each slot.
        """
        whole = ridge_slots + rows * self.slots(CAUSAL)
        own_layers = self.drafter.own_cost * (self.schedule != "plain")
        return ((1 + own_layers) * whole - rows * unverified) / (ridge_slots + rows)

    def begin(
        self, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
    ) -> tuple[Sequences, Speculation]:
        sequences, _ = BlockDecoder().begin(model, sequences, hidden, params)
        zeros = jnp.zeros((len(sequences.start), self.drafter.draft_count), jnp.int32)
        return sequences, Speculation(zeros, zeros[:, 0], self.drafter.initial_state(sequences), zeros, zeros)

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """One pass that verifies. Under `separate`, and `tail` without drafts, a narrow pass drafts first."""
        verify = partial(self._one_pass, model, params, self._widest)
        draft = partial(self._one_pass, model, params, DRAFT)
        if self.schedule != "plain" and self.drafter.own_slots:
            if self.is_guided:
                return self._draft_ahead(model, params, verify(state))[0]
            state, confidence = self._draft_ahead(model, params, state)
            return self._verify_what_pays(model, params, state, confidence) if self.shortens else verify(state)
        if self.is_guided or self.schedule in ("plain", "fused"):
            return verify(state)
        if self.schedule == "separate":
            state = draft(state)
        if not model.backend.has_free_loops:  # the branches below only save slots, and would cost more than those
            return verify(state)
        if self.schedule == "tail":
            has_drafts = (state.sequences.unfinished & (state.decoder_state.ready > 0)).any()
            state = repeat_while(lambda _: ~has_drafts, draft, state, at_most=1)
        return repeat_while(lambda state: state.sequences.unfinished.any(), verify, state, at_most=1)

    def look_ahead(self, grid: Grid, constraint: Constraint, decoder_state: Any) -> tuple[np.ndarray, Speculation]:
        """The tokens that the grammar looks past become the row's drafts."""
        drafts = decoder_state.drafts[0, : decoder_state.ready[0]].tolist()
        tokens, masks = constraint.look_ahead(drafts, self.draft_count * self.is_guided)
        padded = np.zeros_like(decoder_state.drafts)
        padded[0, : len(tokens)] = tokens
        return masks, decoder_state._replace(drafts=padded, ready=np.full_like(decoder_state.ready, len(tokens)))

    @property
    def _drafter(self) -> Drafter:
        return replace(self.drafter, draft_count=self.draft_count)

    @property
    def _widest(self) -> Pass:
        if self.schedule == "plain":
            return VERIFY if self.is_guided else PLAIN
        return VERIFY if self.drafter.own_slots else _WIDEST[self.schedule]

    def _draft_ahead(self, model: LanguageModel, params: SamplingParams, state: DecodeState) -> tuple[DecodeState, Any]:
        """The state with new drafts, and their confidence."""
        drafts, cache = self._drafter.draft_ahead(model, state.sequences, state.cache, params)
        return DecodeState(state.sequences, cache, state.decoder_state.with_drafts(drafts.tokens)), drafts.confidence

    def _verify_what_pays(
        self, model: LanguageModel, params: SamplingParams, state: DecodeState, confidence: Array
    ) -> DecodeState:
        """One pass, with the count of drafts that gives the batch the most expected tokens for the step's cost."""
        counts = np.array([*(count for count in NARROW_COUNTS if count < self.draft_count), self.draft_count])
        costs = [self.cost(model.backend.ridge_slots, len(confidence), self.draft_count - count) for count in counts]
        by_row = 1 + jnp.cumsum(jnp.cumprod(confidence, axis=1), axis=1)[:, counts - 1]
        tokens = jnp.sum(by_row, axis=0, where=state.sequences.unfinished[:, None])
        best = jnp.argmax(tokens / np.array(costs))
        for index, count in enumerate(counts.tolist()):
            verify = partial(replace(self, limit=count)._one_pass, model, params, VERIFY)
            state = repeat_while(lambda _: jnp.bool(True), verify, state, at_most=(best == index).astype(jnp.int32))
        return state

    def _one_pass(self, model: LanguageModel, params: SamplingParams, kind: Pass, state: DecodeState) -> DecodeState:
        """Verify the drafts, and draft anew from the pass's canvas."""
        state, canvas_logits, is_valid = self._verified(model, params, kind, state)
        if kind.canvases == "none":
            return state
        speculation = state.decoder_state
        guesses, drafter_state = self._drafter.draft(speculation.drafter_state, state.sequences, canvas_logits, params)
        speculation = speculation.with_drafts(guesses, is_valid)._replace(drafter_state=drafter_state)
        return state._replace(decoder_state=speculation)

    def _verified(
        self, model: LanguageModel, params: SamplingParams, kind: Pass, state: DecodeState
    ) -> tuple[DecodeState, Array, Array | bool]:
        """The state after a pass, the logits of its canvas, and whether that canvas follows the new `start`."""
        speculation = state.decoder_state
        drafts = speculation.drafts[:, : self.draft_count * kind.verifies]
        ready = jnp.minimum(speculation.ready, drafts.shape[1])
        width = 1 + drafts.shape[1]  # of the clean slots

        output = self._run(model, kind, state, drafts, ready)
        # A single canvas gets its logits from the same matmul as the clean tokens.
        logits = model.logits(output.hidden[:, : width if kind.canvases == "each" else None])
        choices, accepted = _verify(state.sequences, drafts, ready, logits[:, :width], params)
        state, is_kept = with_choices(state, choices, logits[:, :width], ready, accepted)
        state = state._replace(cache=output.cache.commit(is_kept))

        if kind.canvases == "each":  # take the canvas after the last accepted draft
            size = self._drafter.canvas_size
            return state, model.logits(window(output.hidden, width + accepted * size, size)), True
        # A single canvas stands after all the drafts, so it is of use only if all are accepted.
        return state, logits[:, width:], accepted == ready

    def _run(self, model: LanguageModel, kind: Pass, state: DecodeState, drafts: Array, ready: Array) -> ModelOutput:
        start = state.sequences.start
        token_ids = jnp.concatenate([window(state.sequences.tokens, start, 1), drafts], axis=1)
        slots = Slots.at(start[:, None] + jnp.arange(token_ids.shape[1]), block_size=1)
        if kind.canvases != "none" and (size := self._drafter.canvas_size):
            first = slots.position + 1 if kind.canvases == "each" else (start + ready + 1)[:, None]
            slots = slots.joined(Slots.at(first, block_size=1).draft_canvases(size))
        return self._drafter.run(model, token_ids, slots, state.cache)


def with_choices(
    state: DecodeState, choices: Array, logits: Array, ready: Array, accepted: Array
) -> tuple[DecodeState, Array]:
    """Write the choices [b, n] after the newest token and each accepted draft, and count the pass. Says which stay."""
    before = state.sequences
    slot = jnp.arange(choices.shape[1])
    is_kept = (slot <= accepted[:, None]) & before.unfinished[:, None]
    position = before.start[:, None] + 1 + slot
    after = before.after_pass().written(position, choices, is_kept, logits)
    after = after._replace(start=before.start + is_kept.sum(axis=1))
    in_answer = (position[:, :-1] < after.end[:, None]) & before.unfinished[:, None]
    return DecodeState(after, state.cache, _counted(state.decoder_state, in_answer, ready, accepted)), is_kept


def _verify(
    sequences: Sequences, drafts: Array, ready: Array, logits: Array, params: SamplingParams
) -> tuple[Array, Array]:
    """The model's choices [b, 1 + k], and the count [b] of leading drafts that equal them."""
    first = sequences.start + 1
    slot = jnp.arange(drafts.shape[1])
    with_drafts = sequences.tokens.at[jnp.arange(len(drafts))[:, None], first[:, None] + slot].set(drafts)
    choices = sample_from(first, logits, sequences._replace(tokens=with_drafts), params)
    is_accepted = (slot < ready[:, None]) & (jnp.cumsum(drafts != choices[:, :-1], axis=1) == 0)
    return choices, is_accepted.sum(axis=1)


def _counted(speculation: Speculation, in_answer: Array, ready: Array, accepted: Array) -> Speculation:
    """The state with its drafts used up and counted. `in_answer` [b, k] leaves out those past the answer's end."""
    count = in_answer.shape[1]
    slot = jnp.arange(count)
    return speculation._replace(
        ready=jnp.zeros_like(ready),
        offered=speculation.offered.at[:, :count].add(in_answer & (slot < ready[:, None])),
        accepted=speculation.accepted.at[:, :count].add(in_answer & (slot < accepted[:, None])),
    )
