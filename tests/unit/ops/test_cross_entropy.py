from dataclasses import replace

import jax
import numpy as np
import pytest

from blockzoo.ops.backend import CPU, GPU
from blockzoo.ops.cross_entropy import cross_entropy


def with_gradients(function):
    return jax.jit(jax.value_and_grad(function, (0, 1)))


@with_gradients
def chunked(*inputs):
    return 0.01 * cross_entropy(*inputs, CPU).total


@with_gradients
def dense(hidden, table, targets, weights):
    log_probs = jax.numpy.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], axis=-1)
    return -0.01 * (weights * log_probs[..., 0]).sum()


@pytest.mark.parametrize("scored", [0, 1, 128, 129, 300])
def test_the_chunked_head_equals_a_dense_one(scored):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(3, 100, 8)).astype("f"), rng.normal(size=(50, 8)).astype("f")
    targets = rng.integers(50, size=(3, 100))
    weights = (rng.permutation(300) < scored).reshape(3, 100) * rng.random((3, 100), "f")

    ours, theirs = (function(hidden, table, targets, weights) for function in (chunked, dense))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-5), ours, theirs)


@pytest.mark.parametrize("backend", [CPU, replace(GPU, loss_chunk=128)], ids=["cpu", "gpu"])
def test_only_chunks_with_scored_slots_get_logits(backend):
    chunks, hidden, table = [], np.ones((4, 256, 64), "f"), np.ones((2000, 64), "f")

    def counted(logits):
        jax.debug.callback(lambda: chunks.append(1))
        return logits

    def total(weights, transform=jax.numpy.asarray):
        return cross_entropy(hidden, table, np.zeros((4, 256), int), weights, backend, transform).total

    weights = (np.arange(1024) % 5 == 0).reshape(4, 256).astype("f")
    total(weights, counted).block_until_ready()
    jax.effects_barrier()
    assert len(chunks) == 2  # of 8, for 205 scored slots
    # XLA counts a loop's body once, so this is the cost of a chunk.
    assert jax.jit(total).lower(weights).cost_analysis()["flops"] < 1.2 * 2 * 128 * table.size
