import numpy as np
import tiny
from heads import with_random_head

import blockzoo


def test_clean_tokens_are_exactly_the_base(llama):
    ids = tiny.token_ids(2, 9)
    np.testing.assert_array_equal(with_random_head(llama)(ids), blockzoo.load(llama)(ids))
