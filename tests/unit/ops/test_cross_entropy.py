from dataclasses import replace

import jax
import numpy as np
import pytest

from blockzoo.ops.backend import CPU, GPU
from blockzoo.ops.cross_entropy import cross_entropy


def with_gradients(function):
    return jax.jit(jax.value_and_grad(function, (0, 1)))


def chunked(backend):
    return with_gradients(lambda *inputs: 0.01 * cross_entropy(*inputs, backend).total)


CHUNKED = {"stops early": chunked(CPU), "runs all chunks": chunked(replace(GPU, loss_chunk=128))}


@with_gradients
def dense(hidden, table, targets, weights):
    log_probs = jax.numpy.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], axis=-1)
    return -0.01 * (weights * log_probs[..., 0]).sum()


@pytest.mark.parametrize("scored", [0, 1, 128, 129, 300])
@pytest.mark.parametrize("loop", CHUNKED)
def test_the_chunked_head_equals_a_dense_one(loop, scored):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(3, 100, 8)).astype("f"), rng.normal(size=(50, 8)).astype("f")
    targets = rng.integers(50, size=(3, 100))
    weights = (rng.permutation(300) < scored).reshape(3, 100) * rng.random((3, 100), "f")

    ours, theirs = (function(hidden, table, targets, weights) for function in (CHUNKED[loop], dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-5), ours, theirs)
