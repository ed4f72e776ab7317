import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.generation.sampling import sampler as sampling
from blockzoo.generation.sampling.sampler import SamplingParams, penalise, probability_of, sample
from blockzoo.options.generation import SamplingOptions

CHANCES = np.array([0.1, 0.4, 0.2, 0.3])
DISTRIBUTIONS = [
    ({}, CHANCES),
    ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
    ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
    ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ({"temperature": 0}, [0, 1, 0, 0]),
    ({"temperature": 1e-300}, [0, 1, 0, 0]),
    ({"temperature": 1e300, "top_k": 2}, [0, 0.5, 0, 0.5]),
    ({"top_k": 10**30}, CHANCES),
    ({"top_p": 1e-300}, [0, 1, 0, 0]),
]
PROMPTS = np.array([4, 2])
TOP_PS = [0.05, 0.33, 0.77, 0.95, 0.99, 1.0]
cutoff = jax.jit(sampling._cutoff)


def params_of(*rows):
    return SamplingParams.of([SamplingOptions(**{"temperature": 1.0} | row) for row in rows], range(len(rows)))


@pytest.fixture(scope="module")
def samples():
    """One batch, in which every row has other parameters."""
    logits = np.log(np.tile(CHANCES.astype("f"), (len(DISTRIBUTIONS), 20_000, 1)))
    tokens = sample(params_of(*(options for options, _ in DISTRIBUTIONS)), logits, np.zeros(len(logits), int))
    return np.asarray(tokens), np.asarray(probability_of(tokens, logits))


@pytest.mark.parametrize("row", range(len(DISTRIBUTIONS)))
def test_samples_have_the_stated_distribution(samples, row):
    tokens, confidence = (values[row] for values in samples)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 20_000, DISTRIBUTIONS[row][1], atol=0.015)
    np.testing.assert_allclose(confidence, CHANCES[tokens], rtol=1e-5)


@pytest.mark.parametrize("spread", [0.2, 3])
@given(st.integers(0, 999), st.just(0) | st.integers(250, 320) | st.integers(1, 320), st.sampled_from(TOP_PS))
def test_truncation_keeps_the_tokens_that_a_sort_keeps(spread, seed, top_k, top_p):
    """The vocabulary is longer than the shortlist, and the row beside it is not truncated."""
    logits = np.random.default_rng(seed).normal(0, spread, 300).round(1).astype("f")  # rounded, so that there are ties
    logits[seed % 300] = -np.inf
    ranked = np.sort(logits)[::-1][: top_k or None].astype(float)
    if top_p < 1:
        chances = np.exp(ranked) / np.exp(ranked).sum()
        ranked = ranked[chances.cumsum() - chances < top_p]
    found = cutoff(np.tile(logits, (2, 1, 1)), params_of({"top_k": top_k, "top_p": top_p}, {}))
    assert found.ravel().tolist() == [ranked[-1], -np.inf]


@given(st.integers(0, 999), st.sampled_from([0.5, 1.0, 1.3]))
def test_the_repetition_penalty_counts_each_seen_token_once_and_spares_the_row_beside_it(seed, penalty):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(2, 3, 7)).astype("f")
    tokens, is_seen = rng.integers(7, size=(2, 9)), rng.random((2, 3, 9)) < 0.5
    expected, factor = logits.copy(), np.float32(penalty)
    for slot, row in enumerate(expected[0]):
        for token in set(tokens[0, is_seen[0, slot]]):
            row[token] = row[token] * factor if row[token] < 0 else row[token] / factor
    found = penalise(params_of({"repetition_penalty": penalty}, {}), logits, tokens, is_seen, PROMPTS)
    np.testing.assert_array_max_ulp(found[0], expected[0], 2)  # XLA multiplies by the reciprocal, and so rounds twice
    np.testing.assert_array_equal(found[1], logits[1])


@given(st.integers(0, 999), st.sampled_from([0, 0.5, -2]), st.sampled_from([0, 0.25]))
def test_presence_and_frequency_count_the_answers_tokens_alone(seed, presence, frequency):
    rng = np.random.default_rng(seed)
    logits = rng.integers(-9, 9, size=(2, 3, 7)).astype("f")
    tokens, is_seen = rng.integers(7, size=(2, 9)), rng.random((2, 3, 9)) < 0.7
    counts = np.array([np.bincount(tokens[0, 4:][seen[4:]], minlength=7) for seen in is_seen[0]])
    params = params_of({"presence_penalty": presence, "frequency_penalty": frequency}, {})
    expected = [logits[0] - presence * (counts > 0) - frequency * counts, logits[1]]
    np.testing.assert_array_equal(penalise(params, logits, tokens, is_seen, PROMPTS), expected)


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_an_extreme_penalty_keeps_logits_finite(penalty):
    logits = np.tile(np.linspace(-30, 30, 7, dtype="f"), (2, 3, 1))
    tokens, is_seen = np.tile(np.arange(9) % 7, (2, 1)), np.ones((2, 3, 9), bool)
    assert np.isfinite(penalise(params_of({"repetition_penalty": penalty}, {}), logits, tokens, is_seen, PROMPTS)).all()


@pytest.mark.parametrize("size", [1, 128, 300, 49152])
def test_argmax_is_that_of_numpy_with_ties_and_values_that_are_not_finite(size):
    logits = np.random.default_rng(0).integers(0, 60, (4, 3, size)).astype("f")
    logits[0, 0], logits[1, 0, -1], logits[2, 0, size // 2] = -np.inf, np.nan, np.inf
    np.testing.assert_array_equal(jax.jit(sampling.argmax)(logits), logits.argmax(-1))


def test_one_nan_in_a_large_vocabulary_gives_no_token():
    logits = np.random.default_rng(0).normal(size=(3, 1, 49152)).astype("f")
    logits[..., 100] = np.nan
    for rows in ([{"temperature": 0}] * 3, [{"temperature": 0}, {}, {"top_p": 0.9}]):
        assert sample(params_of(*rows), logits, np.zeros(3, int)).ravel().tolist() == [sampling.NO_TOKEN] * 3
