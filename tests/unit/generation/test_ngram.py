import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.generation.drafters.ngram import BONUS, LONGEST_MATCH, ngram_bonus

bonus = jax.jit(ngram_bonus, static_argnums=2)


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12), st.integers(1, 11))
def test_the_echo_bonus_follows_the_longest_earlier_match(row, position):
    expected = np.zeros(5)
    for length in range(1, LONGEST_MATCH + 1):
        for place in range(length, position):
            if row[place - length : place] == row[position - length : position]:
                expected[row[place]] = BONUS * length
    np.testing.assert_array_equal(bonus(jax.numpy.array(row), position, 5), expected)
