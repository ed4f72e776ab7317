import jax
import numpy as np

import blockzoo


def test_the_latent_cache_holds_one_small_vector_a_token(checkpoint):
    from blockzoo.generation.decoders.block import run_window

    model = blockzoo.load(checkpoint("deepseek"))
    _, stored = jax.eval_shape(lambda: run_window(model, jax.numpy.zeros((2, 64), int), (), np.zeros(2, int), 4))
    assert [array.shape for array in jax.tree.leaves(stored)] == [(2, 1, 12 + 8, 64)] * 2
