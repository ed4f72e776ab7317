"""The rule that picks drafts when no schedule is named."""

import numpy as np
import pytest

from blockzoo.generation.decoders.policy import DefaultSchedule
from blockzoo.generation.decoders.speculative import Speculation, SpeculativeDecoder
from blockzoo.generation.drafters.canvas import SelfDrafter
from blockzoo.ops.backend import CPU, GPU


def policy_on(backend):
    return DefaultSchedule(SpeculativeDecoder(SelfDrafter(7, mask_token_id=0), backend.draft_schedule), backend)


def observe(policy, steps, *, offered, accepted):
    def state(offered, accepted):
        return Speculation(None, None, None, np.full((1, 7), offered), np.full((1, 7), accepted))

    policy.observe(steps, state(0, 0), state(offered, accepted))


@pytest.mark.parametrize(
    ("backend", "rows", "schedule", "drafts"),
    [(CPU, 1, "separate", 7), (CPU, 4, "separate", 3), (GPU, 4, "fused", 7), (GPU, 16, "fused", 3)],
)
def test_a_larger_batch_takes_fewer_drafts(backend, rows, schedule, drafts):
    decoder = policy_on(backend).choose(rows, [None] * rows)
    assert (decoder.schedule, decoder.draft_count) == (schedule, drafts)


def test_drafts_that_fail_are_given_up_and_later_tried_again():
    policy = policy_on(CPU)
    observe(policy, 16, offered=16, accepted=0)
    assert policy.choose(1, [None]).schedule == "plain"
    observe(policy, 2000, offered=0, accepted=0)
    assert policy.choose(1, [None]).schedule == "separate"


def test_a_full_batch_verifies_forced_tokens_only_if_enough_rows_have_them():
    policy = policy_on(CPU)
    assert policy.choose(8, [9] * 8).is_guided and not policy.choose(8, [9, *[0] * 7]).is_guided
    assert not policy.choose(8, [*[9] * 7, None]).is_guided  # a row without a grammar would only wait


@pytest.mark.parametrize("backend", [CPU, GPU])
@pytest.mark.parametrize("accepted", [0, 50])
def test_every_choice_was_among_the_candidates_that_a_server_compiles(backend, accepted):
    policy = policy_on(backend)
    observe(policy, 50, offered=50, accepted=accepted)
    for rows in (1, 4, 8, 64):
        assert {policy.choose(rows, [forced] * rows) for forced in (None, 0, 9)} <= set(policy.candidates(rows))
