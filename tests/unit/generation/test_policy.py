"""The rule that picks drafts when no schedule is named."""

import numpy as np
import pytest

from blockzoo.generation.decoders.policy import DefaultSchedule, NamedSchedule
from blockzoo.generation.decoders.speculative import Speculation, SpeculativeDecoder
from blockzoo.generation.drafters.canvas import SelfDrafter
from blockzoo.generation.drafters.dflash import DFlashDrafter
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


def confident_policy(backend):
    return DefaultSchedule(SpeculativeDecoder(DFlashDrafter(7, own_slots=7, has_confidence=True), "separate"), backend)


def test_only_a_batch_on_a_device_with_free_branches_shortens_its_drafts():
    assert confident_policy(CPU).choose(2, [None] * 2).shortens
    assert not confident_policy(CPU).choose(2, [0] * 2).shortens  # a grammar has been told of all drafts
    assert not confident_policy(CPU).choose(1, [None]).shortens
    assert not confident_policy(GPU).choose(2, [None] * 2).shortens


def test_a_tree_is_taken_only_where_its_wider_pass_costs_less_than_it_gains():
    """With 16 slots for 8, a GPU's pass costs 272 / 264 for one row and 384 / 320 for eight, and a CPU's 28 / 20."""
    tree = confident_policy(GPU).choose(1, [None])
    assert (tree.schedule, tree.size) == ("tree", 15)
    assert confident_policy(GPU).choose(1, [0]).schedule != "tree"
    assert confident_policy(GPU).choose(8, [None] * 8).schedule == "separate"
    assert confident_policy(CPU).choose(1, [None]).schedule == "separate"


def test_the_expected_speed_counts_the_rounds_that_an_answers_end_cut_short():
    policy = NamedSchedule(SpeculativeDecoder(DFlashDrafter(7, own_slots=7), "separate"))
    observe(policy, 1, offered=[10, 5, 0, 0, 0, 0, 0], accepted=[10, 5, 0, 0, 0, 0, 0])
    assert policy.expected_speeds(CPU) == pytest.approx([2 * 13 / 14, 2.5 * 13 / 15])


@pytest.mark.parametrize(("verified", "schedule"), [(1, "separate"), (7, "plain")])
def test_shortened_drafts_are_charged_only_for_what_was_verified(verified, schedule):
    """1.5 tokens pay for a pass of 2 slots in each of 3 rows, which costs 18 / 15, and not for one of 8."""
    policy = confident_policy(CPU)
    observe(policy, 1, offered=1000 * (np.arange(7) < verified), accepted=500 * (np.arange(7) < 1))
    assert policy.choose(3, [None] * 3).schedule == schedule


def test_the_best_count_of_drafts_stops_where_a_slot_costs_more_than_it_gains():
    """Tokens over cost are 1.8 / 14, 2.3 / 15, 2.5 / 16 and 2.6 / 17."""
    policy = NamedSchedule(SpeculativeDecoder(DFlashDrafter(7, own_slots=7, own_cost=0.3), "separate"))
    observe(policy, 1, offered=10, accepted=[8, 5, 2, 1, 0, 0, 0])
    assert policy.best_count(CPU) == 3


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
