import jax
import numpy as np
import pytest

from blockzoo.generation.sampling import Policy


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_proposals_have_the_stated_distribution(options, expected):
    chances = np.array([0.1, 0.4, 0.2, 0.3])
    policy = Policy(**{"threshold": 0.9, "temperature": 1.0, "top_k": 0, "top_p": 1.0} | options)
    tokens, confidence = policy.propose(jax.numpy.log(np.tile(chances, (20_000, 1))), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 20_000, expected, atol=0.015)
    np.testing.assert_allclose(confidence, chances[tokens], rtol=1e-5)
