"""The planner against a made-up clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.drafters.canvas import SelfDrafter
from blockzoo.generation.planner import Planner

SLOTS = 7


class LinearCosts:
    def __init__(self, slope):
        self.slope, self.timed = slope, set()

    def of(self, width):
        self.timed.add(width)
        return self.at_least(width)

    def at_least(self, width):
        return max((1 + self.slope * (known - 1) for known in self.timed if known <= width), default=0)


def planner_for(costs):
    return Planner(SpeculativeDecoder(SelfDrafter(SLOTS, 0), "separate"), lambda *_: costs)


def simulated(slope, rate, tokens=1500):
    """The time for each token, where a plain pass takes 1, and the last plan. Each draft is right at this rate."""
    rng, planner = np.random.default_rng(0), planner_for(LinearCosts(slope))
    written, time, has_drafts = 0, 0.0, False
    while written < tokens:
        plan = planner.choose(1, 128, lambda _: True)
        steps, k, (offered, accepted) = planner.steps_until_next_choice(32), plan.draft_count, np.zeros((2, SLOTS))
        for _ in range(steps):
            widths = {"plain": [1], "separate": [k + 1] * 2, "fused": [(k + 1) ** 2]}.get(plan.schedule)
            widths = widths or [k + 1] * (not has_drafts) + [2 * k + 1]
            right = 0 if plan.schedule == "plain" else int(np.cumprod(rng.random(k) < rate).sum())
            offered[:k] += plan.schedule != "plain"
            accepted[:right] += 1
            written, has_drafts = written + len(widths) + right, right == k
            time += sum(1 + slope * (width - 1) for width in widths)
        planner.observe(steps, offered, accepted)
    return time / written, plan


@given(st.floats(0, 1), st.floats(0, 1))
def test_drafting_is_never_much_slower_than_plain_decoding(slope, rate):
    assert simulated(slope, rate)[0] < 1.05


@pytest.mark.parametrize(
    ("slope", "rate", "schedule", "count"),
    [(0, 0.7, "fused", 7), (0.03, 1, "tail", 7), (0.2, 0.8, "separate", 3), (0.2, 0.1, "plain", 1), (1, 1, "plain", 1)],
)
def test_the_fastest_plan_is_found(slope, rate, schedule, count):
    plan = simulated(slope, rate)[1]
    assert (plan.schedule, plan.draft_count) == (schedule, count)


def test_wide_passes_that_cannot_pay_are_not_timed():
    planner_for(costs := LinearCosts(slope=1)).choose(32, 128, lambda _: True)
    assert max(costs.timed) <= 8


def test_a_plan_that_does_not_fit_the_cache_is_not_chosen():
    assert planner_for(LinearCosts(slope=0)).choose(1, 128, lambda plan: plan.draft_count < 7).draft_count == 3
