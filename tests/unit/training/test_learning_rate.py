import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.training.step.optimizer import learning_rate


@given(st.integers(1, 300), st.integers(0, 120), st.data())
def test_the_rate_is_a_linear_warm_up_and_then_a_cosine_to_a_tenth(steps, warmup, data):
    step = data.draw(st.integers(1, steps))
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)
    share = step / warmup if step <= warmup else 0.55 + 0.45 * math.cos(math.pi * progress)
    assert learning_rate(step, peak=3e-4, warmup=warmup, steps=steps) == pytest.approx(3e-4 * share, rel=1e-12)
