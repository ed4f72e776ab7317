import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from released import FIXTURES

import blockzoo
from blockzoo import BlockzooError
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.data.batches.batch import check_batch, collate
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion


@given(st.sampled_from(tiny.CONTRACTS), st.integers(2, 6), st.integers(1, 9), st.integers(1, 12), st.integers(0, 99))
def test_complementary_masks_score_every_token_once(contract, size, prompt, answer, seed):
    settings = DiffusionSettings(contract=contract, block_size=size, mask_token_id=tiny.MASK)
    builder, end = BlockDiffusion(noise="complementary").rows_for(settings), prompt + answer
    example = Example(np.arange(end) + 10, ((prompt, end),))
    segment = builder.lay_out(example, np.random.default_rng(seed))
    scored = np.bincount(segment["position"], segment["targets_loss_mask"])
    assert scored.tolist() == [0] * prompt + [1] * (answer + -end % size)
    assert len(segment["position"]) == builder.slots(example)
    check_batch(collate([[segment]], 1, builder.slots(example)), settings, tiny.VOCAB)


def suffix(eligible, rng):
    masked = eligible & (np.arange(eligible.shape[1]) >= 2)
    return masked, masked * 0.5


def test_a_schedule_is_a_function_or_its_name():
    model = blockzoo.load(FIXTURES / "export")
    passed, named = (next(blockzoo.batches(model, tiny.CHATS, noise=x)) for x in (suffix, f"{__name__}:suffix"))
    tiny.assert_same_tensors(passed, named)
    is_masked = (passed["canvas"] > 0) & passed["completion_mask"] & (passed["position"] % 4 >= 2)
    assert is_masked.any() and np.array_equal(passed["corruption_mask"], is_masked)
    assert set(passed["targets_loss_mask"][is_masked]) == {0.5}


def test_the_count_of_canvases_must_not_change():
    model = blockzoo.load(FIXTURES / "export")
    with pytest.raises(BlockzooError, match="the same count"):
        next(blockzoo.batches(model, tiny.CHATS, noise=lambda eligible, _: ([eligible] * len(eligible),) * 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "complement"}, "Did you mean 'complementary'"),
        ({"noise": lambda eligible, rng: 1 / 0}, "ZeroDivisionError"),
        ({"noise": lambda eligible, rng: (eligible[0], eligible[0])}, "the shape of `eligible`"),
        ({"noise": lambda eligible, rng: (eligible | True, eligible)}, "masks a seed or a prompt's token"),
        ({"noise": lambda eligible, rng: (eligible, eligible * np.nan)}, "finite weights"),
        ({"noise": lambda eligible, rng: (eligible & False, eligible)}, "0 where it masks nothing"),
        ({"noise": "complementary", "loss_weighting": "elbo"}, "Give one of them"),
        ({"noise": "complementary", "context": "noisy"}, "needs several canvases"),
        ({"noise": suffix, "min_noise": 0.5}, "--min-noise is for"),
        ({"noise": "complementary", "objective": "causal_lm"}, "Add --objective block_diffusion"),
    ],
)
def test_a_wrong_schedule_is_refused(tmp_path, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.train(FIXTURES / "base", tiny.CHATS, tmp_path / "out", **{"objective": "block_diffusion"} | options)
    assert not list(tmp_path.iterdir())
