"""Corruption, layout and packing. No model runs here."""

import math
from collections import Counter
from itertools import combinations, islice

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import blockzoo
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.data.batches.batch import check_batch, collate
from blockzoo.data.batches.noise import draw_noise
from blockzoo.data.batches.packing import pack
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion


@st.composite
def examples(draw):
    edges = np.cumsum(draw(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 9)), min_size=1, max_size=4)))
    ids = draw(
        st.lists(st.integers(0, 5), min_size=int(edges[-1]), max_size=int(edges[-1]))
    )  # pad, end and mask ids too
    return Example(np.array(ids), tuple(map(tuple, edges.reshape(-1, 2).tolist())))


def builders(context):
    settings = st.builds(
        DiffusionSettings,
        contract=st.sampled_from(tiny.CONTRACTS),
        block_size=st.integers(2, 5),
        mask_token_id=st.just(tiny.MASK),
        context=st.just(context),
    )
    scopes, weightings = st.sampled_from(["completion", "all"]), st.sampled_from(["uniform", "elbo"])
    return st.builds(BlockDiffusion.rows_for, st.builds(BlockDiffusion, loss_weighting=weightings), settings, scopes)


@given(examples(), builders("clean") | builders("noisy"), st.integers(0, 99))
def test_corruption_keeps_to_the_scope(example, builder, seed):
    segment = builder.lay_out(example, np.random.default_rng(seed))
    assert len(segment["token_ids"]) == builder.slots(example)
    batch = collate([[segment]], 2, builder.slots(example) + 3)
    check_batch(batch, builder.settings, tiny.VOCAB)
    corrupted, scored = batch["corruption_mask"], batch["targets_loss_mask"] > 0
    assert not (corrupted & ~scored).any()
    assert not (scored & ~(batch["completion_mask"] & batch["validity_mask"])).any()
    assert (batch["token_ids"] == batch["target_ids"])[~corrupted].all()
    again = builder.lay_out(example, np.random.default_rng(seed))
    assert all(np.array_equal(segment[name], again[name]) for name in segment)


@given(examples(), builders("clean"))
def test_each_answer_has_full_canvases_of_its_own(example, builder):
    segment, size = builder.lay_out(example, np.random.default_rng(0)), builder.grid.block_size
    assert segment["token_ids"][segment["canvas"] == 0].tolist() == example.token_ids.tolist()
    assert not segment["targets_loss_mask"][segment["canvas"] == 0].any()
    expected = []
    for start, end in builder.spans(example):
        filled = [*example.token_ids[:end], *[example.token_ids[end - 1]] * size]
        expected += [filled[left : left + size] for left in range(start // size * size, end, size)]
    assert segment["target_ids"][segment["canvas"] > 0].reshape(-1, size).tolist() == expected
    assert segment["corruption_mask"][segment["canvas"] > 0].reshape(-1, size).any(axis=1).all()


@given(examples(), builders("noisy"))
def test_a_noisy_stream_scores_each_answer_once_and_hides_the_next_prompt(example, builder):
    parts = list(builder.parts([example]))
    assert [span for part in parts for span in builder.spans(part)] == list(builder.spans(example))
    assert sum(len(part.token_ids) - part.repeated for part in parts) == len(example.token_ids)
    for part in parts:
        assert all(end % builder.grid.block_size == 0 or end == len(part.token_ids) for _, end in builder.spans(part))


@pytest.mark.parametrize("weighting", ["uniform", "elbo"])
@pytest.mark.parametrize("eligible", [[0, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 0]])
def test_noise_has_the_stated_distribution(weighting, eligible):
    draws, slots, low = 40_000, sum(eligible), 0.2
    masked, weights = draw_noise(
        np.tile(np.array(eligible, bool), (draws, 1)), weighting, low, np.random.default_rng(0)
    )
    rates = np.linspace(low, 1, 10_001)
    patterns = Counter(map(tuple, masked))
    assert len(patterns) == 2**slots - 1
    for pattern, seen in patterns.items():
        count = sum(pattern)
        if weighting == "elbo":
            chance = 1 / slots / math.comb(slots, count)
        else:
            chance = np.mean(
                rates**count * (1 - rates) ** (slots - count) + (count == 1) * (1 - rates) ** slots / slots
            )
        assert seen / draws == pytest.approx(chance, abs=4 * math.sqrt(0.25 / draws))
    counts = masked.sum(axis=1)
    np.testing.assert_allclose(weights, masked * (slots / counts[:, None] if weighting == "elbo" else 1))
    if slots > 1:  # neighbouring blocks are independent
        assert abs(np.corrcoef(counts[1:], counts[:-1])[0, 1]) < 4 / math.sqrt(draws)


def test_a_block_with_nothing_eligible_gets_no_mask():
    for weighting in ("uniform", "elbo"):
        masked, weights = draw_noise(np.zeros((5, 4), bool), weighting, 0.5, np.random.default_rng(0))
        assert not masked.any() and not weights.any()


@given(st.lists(st.integers(1, 20), max_size=300))
def test_packing_loses_nothing_and_overfills_nothing(sizes):
    rows = list(pack(range(len(sizes)), sizes.__getitem__, 20))
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    assert all(0 < sum(sizes[index] for index in row) <= 20 for row in rows)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=9))
def test_a_row_starts_with_the_oldest_example_and_is_as_full_as_can_be(sizes):
    row = next(pack(range(len(sizes)), sizes.__getitem__, 20))
    totals = (sizes[0] + sum(others) for count in range(9) for others in combinations(sizes[1:], count))
    assert (row[0], sum(sizes[index] for index in row)) == (0, max(total for total in totals if total <= 20))


def test_rows_depend_on_the_seed_and_not_on_the_batch_size(llama):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama))

    def rows(batch_size, name="token_ids", **options):
        batches = blockzoo.batches(model, tiny.CHATS, epochs=None, batch_size=batch_size, **options)
        return np.concatenate([batch[name] for batch in islice(batches, 12 // batch_size)])

    assert np.array_equal(rows(2), rows(3))
    assert not np.array_equal(rows(2), rows(2, seed=1))
    assert np.array_equal(rows(2, "target_ids"), rows(2, "target_ids", loss_weighting="elbo"))  # packing ignores noise


def test_noise_is_fresh_in_each_epoch(llama):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    first, second = blockzoo.batches(model, [{"text": "z" * 80}], epochs=2, batch_size=1)
    assert np.array_equal(first["target_ids"], second["target_ids"])
    assert not np.array_equal(first["corruption_mask"], second["corruption_mask"])


def test_special_tokens_in_the_text_are_ordinary_tokens(llama):
    (batch,) = blockzoo.batches(blockzoo.load(llama), [{"prompt": "<end>a", "completion": "<pad><mask><end>b"}])
    row = {name: field[0, :8].tolist() for name, field in batch.items()}
    assert row["token_ids"][2:5] == [tiny.PAD, tiny.MASK, tiny.END]
    assert row["validity_mask"] == [True] * 7 + [False]
    assert row["targets_loss_mask"] == [0, 0, 1, 1, 1, 1, 1, 0]
    assert not any(row["corruption_mask"])
