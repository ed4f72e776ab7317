"""Which decoder takes a batch's next step. No choice depends on the clock, so a run's passes are repeatable."""

from dataclasses import replace
from typing import Any

import numpy as np

from blockzoo.contracts.settings import CAUSAL
from blockzoo.generation.decoders.base import Decoder
from blockzoo.generation.decoders.speculative import Speculation, SpeculativeDecoder
from blockzoo.generation.decoders.tree import TreeDecoder
from blockzoo.ops.backend import Backend
from blockzoo.options.types import Schedule

FORCED_DRAFTS = 3  # with the newest token they make four slots, which cost little more than one
_PRIOR_ROUNDS = 2  # drafts start with the credit of this many rounds in which all were accepted
_HALF_LIFE = 256  # steps. As the counts fade the credit returns, so plain decoding tries drafts again now and then.
_MIN_STEPS = 8
_TREE_GAIN = 1.1  # in tokens a pass, of a tree with twice the slots of its chain. It is the least that was measured.


class Policy:
    """Always picks one decoder. A subclass picks among decoders that share one kind of state."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder  # it begins every answer

    @property
    def schedule(self) -> Schedule:
        """How drafts have been verified."""
        return "plain"

    @property
    def acceptance(self) -> list[float | None]:
        """For each draft slot, the share of its drafts that were accepted, or None if it had none."""
        return []

    def candidates(self, batch_size: int) -> list[Decoder]:
        """All that `choose` may return for this size. The first is the likeliest."""
        return [self.decoder]

    def choose(self, batch_size: int, forced: list[int | None]) -> Decoder:
        """`forced` has, for each running row, how many next tokens its grammar forces, or None without a grammar."""
        return self.decoder

    def steps_until_next_choice(self, limit: int) -> int:
        return limit

    def observe(self, steps: int, before: Any, after: Any) -> None:
        """Take note of the decoder's state before and after some steps."""


class NamedSchedule(Policy):
    """Drafts as --schedule says, with all of the drafter's slots."""

    decoder: SpeculativeDecoder

    def __init__(self, decoder: SpeculativeDecoder) -> None:
        super().__init__(decoder)
        self.offered = np.zeros(decoder.drafter.draft_count, int)
        self.accepted = np.zeros_like(self.offered)

    @property
    def schedule(self) -> Schedule:
        return self.decoder.schedule

    @property
    def acceptance(self) -> list[float | None]:
        return [float(kept / count) if count else None for kept, count in zip(self.accepted, self.offered, strict=True)]

    def expected_speeds(self, backend: Backend) -> list[float]:
        """One row's speed over plain decoding with 1, 2, ... drafts, for the slots that were used."""
        chain = self.decoder.chain()
        # Every round counts, also for a slot past its answer's end, since a pass is no cheaper for that.
        tokens = chain.tokens_a_pass(np.cumsum(self.accepted[self.offered > 0]) / max(self.offered[0], 1))
        costs = [replace(chain, limit=count).cost(backend.ridge_slots, 1) for count in range(1, len(tokens) + 1)]
        return (tokens / costs).tolist()

    def best_count(self, backend: Backend) -> int:
        return 1 + int(np.argmax(self.expected_speeds(backend) or [0]))

    def candidates(self, batch_size: int) -> list[Decoder]:
        return [self.decoder, self.decoder.guided()]

    def choose(self, batch_size: int, forced: list[int | None]) -> Decoder:
        return self.decoder.guided() if _has_grammar(forced) else self.decoder

    def observe(self, steps: int, before: Speculation, after: Speculation) -> None:
        self.offered += np.sum(after.offered - before.offered, axis=0)
        self.accepted += np.sum(after.accepted - before.accepted, axis=0)


class DefaultSchedule(NamedSchedule):
    """Drafts as widely as the device and the batch size allow, for as long as enough drafts are accepted to pay."""

    def __init__(self, decoder: SpeculativeDecoder, backend: Backend) -> None:
        super().__init__(decoder)
        self._backend = backend
        self._plain = replace(decoder, schedule="plain", limit=min(decoder.draft_count, FORCED_DRAFTS))
        self._last_drafting = self._plain
        self._rounds = 0.0  # the recent rounds of drafts
        self._verified = 0.0  # their drafts
        self._gained = 0.0  # and the accepted ones

    @property
    def schedule(self) -> Schedule:
        return self._last_drafting.schedule

    def candidates(self, batch_size: int) -> list[Decoder]:
        widest = self._widest(batch_size)
        return list(dict.fromkeys([widest, self._plain, widest.guided()]))

    def choose(self, batch_size: int, forced: list[int | None]) -> Decoder:
        widest = self._widest(batch_size)
        guided = widest.guided()
        if widest != self._plain and self._tokens_a_pass(widest) > self._cost(widest, batch_size):
            self._last_drafting = widest
            return guided if _has_grammar(forced) else widest
        if None in forced:  # a wide pass would make that row wait for the others' forced tokens
            return self._plain
        tokens = 1 + np.mean([min(count or 0, guided.draft_count) for count in forced])
        return guided if tokens > self._cost(guided, batch_size) else self._plain

    def steps_until_next_choice(self, limit: int) -> int:
        """Few while little is known, so that bad drafts are given up early."""
        is_trying = self._last_drafting != self._plain
        return min(max(int(self._rounds), _MIN_STEPS), limit) if is_trying else limit

    def observe(self, steps: int, before: Speculation, after: Speculation) -> None:
        super().observe(steps, before, after)
        kept = 0.5 ** (steps / _HALF_LIFE)
        self._rounds = kept * self._rounds + float(np.sum(after.offered[:, 0] - before.offered[:, 0]))
        self._verified = kept * self._verified + float(np.sum(after.offered - before.offered))
        self._gained = kept * self._gained + float(np.sum(after.accepted - before.accepted))

    def _widest(self, batch_size: int) -> SpeculativeDecoder:
        """The first of these that fits in a pass: all drafts, 7 or 3, in the device's schedule or in `separate`."""
        if self.decoder.schedule == "plain":
            return self._plain
        allowed = min(self.decoder.draft_count, self._backend.max_drafts)
        # Each count of drafts is a branch, which a single row gains too little from to be worth compiling.
        shortens = self.decoder.drafter.has_confidence and self._backend.has_free_loops and batch_size > 1
        schedules: tuple[Schedule, ...] = self.decoder.schedule, "separate"
        for schedule in schedules:
            for count in (allowed, min(allowed, 7), min(allowed, 3)):
                decoder = replace(self.decoder, schedule=schedule, limit=count, shortens=shortens)
                if batch_size * decoder.slots(CAUSAL) <= self._backend.max_verified_slots:
                    return self._tree_if_it_pays(decoder, batch_size)
        return self._plain

    def _tree_if_it_pays(self, chain: SpeculativeDecoder, batch_size: int) -> SpeculativeDecoder:
        """Only for a head with layers. Other drafters would need a second pass of the base, which `fused` saves."""
        if not chain.drafter.own_slots:
            return chain
        tree = TreeDecoder(chain.drafter, limit=chain.limit, size=2 * chain.draft_count + 1)
        ridge = self._backend.ridge_slots
        return tree if tree.cost(ridge, batch_size) < _TREE_GAIN * chain.cost(ridge, batch_size) else chain

    def _tokens_a_pass(self, decoder: SpeculativeDecoder) -> float:
        accepted = (self._gained + _PRIOR_ROUNDS * decoder.draft_count) / (self._rounds + _PRIOR_ROUNDS)
        return decoder.tokens_a_pass(accepted)

    def _cost(self, decoder: SpeculativeDecoder, batch_size: int) -> float:
        verified = (self._verified + _PRIOR_ROUNDS * decoder.draft_count) / (self._rounds + _PRIOR_ROUNDS)
        unverified = max(decoder.draft_count - verified, 0) if decoder.shortens else 0
        return decoder.cost(self._backend.ridge_slots, batch_size, unverified)


def _has_grammar(forced: list[int | None]) -> bool:
    return any(count is not None for count in forced)
