import numpy as np
import pytest

from blockzoo.training.run.metrics import training_loss_change


@pytest.mark.parametrize(
    ("trend", "fell"),
    [
        (np.linspace(4, 2, 60), True),
        (np.full(60, 3.0), False),
        (np.r_[5.4, 4, 9 + np.zeros(12), 6 + np.zeros(46)], False),
    ],
)
def test_the_verdict_sees_through_noise_and_spikes(trend, fell):
    assert training_loss_change(trend + np.random.default_rng(0).normal(0, 0.3, 60))[2] == fell
