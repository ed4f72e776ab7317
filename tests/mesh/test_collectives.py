"""The kernels that devices compute together, against one device."""

import re

import jax
import numpy as np
import pytest

from blockzoo.ops.backend import CPU, GPU, TPU
from blockzoo.ops.cross_entropy import cross_entropy
from blockzoo.ops.experts import mix_experts
from blockzoo.sharding.mesh import make_mesh, use_mesh

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs JAX_NUM_CPU_DEVICES=4")


def compared(function, mesh, *inputs):
    """Checks the value and the gradients on the mesh, and returns the program for it."""
    with_gradients = jax.jit(jax.value_and_grad(function, tuple(range(len(inputs))), has_aux=True))
    expected = with_gradients(*inputs)
    with use_mesh(make_mesh(mesh, None)):
        found, text = with_gradients(*inputs), with_gradients.lower(*inputs).as_text()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4), found, expected)
    return text


@pytest.mark.parametrize(("backend", "used"), [(CPU, 2), (GPU, 2), (GPU, 9), (TPU, 3)])  # choice 8 is no expert
def test_an_all_to_all_drops_no_token_however_uneven_the_routing(backend, used):
    rng = np.random.default_rng(0)
    chosen = jax.numpy.asarray(np.argsort(rng.random((4, 11, used)))[..., :2])
    weights = tuple(rng.normal(size=shape) / 2 for shape in ((8, 5, 4), (8, 5, 4), (8, 4, 5)))

    def summed(x, gates, weights):
        return jax.numpy.sin(y := mix_experts(x, gates, chosen, weights, backend)).sum(), y

    assert "all_to_all" in compared(summed, "expert=4", rng.normal(size=(4, 11, 4)), rng.random((4, 11, 2)), weights)


@pytest.mark.parametrize(
    ("mesh", "length", "rows_held"),
    [
        ("tensor=4", 90, 16),
        ("fsdp=2,tensor=2", 90, 32),
        ("fsdp=2,context=2", 6, 16),
        ("fsdp=4", 90, 64),
    ],
)
def test_the_loss_splits_the_vocabulary_unless_the_slots_are_more(mesh, length, rows_held):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(4, length, 8)).astype("f"), rng.normal(size=(64, 8)).astype("f")
    targets = rng.integers(64, size=(4, length))
    weights = (rng.random((4, length), "f") - 0.3).clip(0) / length

    text = compared(lambda *x: tuple(cross_entropy(*x, targets, weights, CPU)), mesh, hidden, table)
    assert re.search(rf"dot_general.*= \[1\] x \[1\].*\(tensor<{rows_held}x8xf32>, ", text)
