"""Pick the schedule and the count of drafts that write a token in the least time, or plain decoding if that does.

The time of each kind of pass is measured before it is first needed. Acceptance is counted while the model decodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Protocol

import numpy as np

from blockzoo.generation.decoders.speculative import DRAFT, FUSED, TAIL, VERIFY, SpeculativeDecoder
from blockzoo.generation.drafters.base import SeparateDrafter
from blockzoo.options.types import Schedule

# Under this many parameters, a pass is too short for the clock to tell schedules apart.
MIN_PARAMETERS = 2**20
# A drafting plan must promise this much more than plain decoding, since picking drafts is not timed. A batch needs
# more, since it waits for the row whose drafts are worst.
_MARGIN, _BATCH_MARGIN = 1.05, 1.25
_SWITCH_MARGIN = 1.08  # another plan has to be compiled
_PRIOR_ROUNDS = 2  # the first guess at the acceptance counts as this many rounds
_HALF_LIFE = 256  # steps. As counts fade the guess returns, so plain decoding tries drafts again now and then.
_MIN_STEPS = 2


class Costs(Protocol):
    def of(self, width: int) -> float: ...
    def at_least(self, width: int) -> float: ...


class Planner:
    def __init__(self, decoder: SpeculativeDecoder, costs_for: Callable[[int, int], Costs]) -> None:
        """`costs_for` takes a batch size and a capacity."""
        self._costs_for, self.plain = cache(costs_for), replace(decoder, schedule="plain", limit=1)
        self._plans = sorted(_plans(decoder), key=lambda plan: max(_passes(plan, 0, 1)))
        self._offered, self._accepted = np.zeros((2, decoder.drafter.draft_count))
        self._current: SpeculativeDecoder | None = None

    def observe(self, steps: int, offered: np.ndarray, accepted: np.ndarray) -> None:
        """Take the counts [k] of the latest steps."""
        kept = 0.5 ** (steps / _HALF_LIFE)
        self._offered, self._accepted = kept * self._offered + offered, kept * self._accepted + accepted

    def steps_until_next_choice(self, most: int) -> int:
        """Few while little is known, so that bad drafts are given up early."""
        return most if self._current == self.plain else min(max(int(self._offered[0]), _MIN_STEPS), most)

    def choose(self, batch_size: int, capacity: int, fits: Callable[[SpeculativeDecoder], bool]) -> SpeculativeDecoder:
        costs, reach = self._costs_for(batch_size, capacity), self._reach()
        best, least = self.plain, costs.of(1)
        for plan in filter(fits, self._plans):
            chances = reach[: plan.draft_count]
            passes = _passes(plan, chances[-1], batch_size)
            tokens = chances.sum() + 1 + _drafting_passes(plan, chances[-1])
            handicap = (_MARGIN if batch_size == 1 else _BATCH_MARGIN) / tokens
            handicap *= 1 if self._current in (plan, None) else _SWITCH_MARGIN
            # Plans come by width, so the narrower ones often rule a wide pass out before it is timed.
            if handicap * sum(count * costs.at_least(width) for width, count in passes.items()) >= least:
                continue
            if (seconds := handicap * sum(count * costs.of(width) for width, count in passes.items())) < least:
                best, least = plan, seconds
        self._current = best
        return best

    def _reach(self) -> np.ndarray:
        """[k]: the chance that a slot's draft is accepted, and so all before it too.

        The first guess is that the drafter's size suits its text. A slot with few counts follows the one before it.
        """
        rate, chance, chances = 1 - 1 / (len(self._offered) + 1), 1.0, []
        for offered, accepted in zip(self._offered, self._accepted, strict=True):
            rate = min((accepted + _PRIOR_ROUNDS * rate) / (offered * chance + _PRIOR_ROUNDS), 1)
            chances.append(chance := chance * rate)
        return np.array(chances)


def _plans(decoder: SpeculativeDecoder) -> Iterator[SpeculativeDecoder]:
    """With the newest token, these counts make passes of 2, 4, 8 or 16 slots, which suit the kernels."""
    most = decoder.drafter.draft_count
    schedules: list[Schedule] = (
        ["separate"] if isinstance(decoder.drafter, SeparateDrafter) else ["separate", "tail", "fused"]
    )
    for count in sorted({min(count, most) for count in (1, 3, 7, most)}):
        for schedule in schedules:
            yield replace(decoder, schedule=schedule, limit=count)


def _drafting_passes(plan: SpeculativeDecoder, all_accepted: float) -> float:
    """The mean count of the model's passes that only draft, for each round. Each writes a token too."""
    if isinstance(plan.drafter, SeparateDrafter):
        return 0
    return {"separate": 1, "tail": 1 - all_accepted, "fused": 0}[plan.schedule]


def _passes(plan: SpeculativeDecoder, all_accepted: float, batch_size: int) -> dict[int, float]:
    """By width, the mean count of passes for each round of drafts that a row has verified."""
    if isinstance(plan.drafter, SeparateDrafter):
        return {plan.slots_in(VERIFY): 1 + plan.drafter.cost}
    counts = {
        "separate": [(DRAFT, 1.0), (VERIFY, 1.0)],
        # In a batch, a row without drafts gets them in the wide pass of the others.
        "tail": [(DRAFT if batch_size == 1 else TAIL, 1 - all_accepted), (TAIL, 1.0)],
        "fused": [(FUSED, 1.0)],
    }[plan.schedule]
    widths = [(plan.slots_in(kind), count) for kind, count in counts]
    return {width: sum(count for other, count in widths if other == width) for width, _ in widths}
