"""The native attention over whole rows, and its gradients, against dense attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.ops.attention.dense import dense
from blockzoo.ops.attention.native import NativeAttention
from blockzoo.ops.cpu import native

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are for CPUs")


def every_kernel():
    assert native.usable_instruction_sets(), "install blockzoo with a C++ compiler at hand"
    names = native.usable_instruction_sets()[:3]  # AMX trains with AVX-512's
    return [NativeAttention(native.NativeKernels(name, count)) for name in names for count in (1, 5)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def with_gradients(function, inputs, cotangent):
    result, pull_back = jax.vjp(function, *inputs)
    return result, *pull_back(cotangent)


def shuffled_slots(length, seed):
    """Two rows of several examples with canvases and padding, in no order."""
    rng = np.random.default_rng(seed)
    example, position, canvas = (rng.integers(*bounds, size=(2, length)) for bounds in ((PADDING, 3), (24,), (3,)))
    example[1, : length // 2] = 7  # so that whole tiles see nothing of each other
    return Slots(*(jnp.asarray(field, jnp.int32) for field in (example, position, position // 4, canvas)))


@pytest.mark.parametrize(
    ("groups", "queries", "keys", "key_size", "value_size", "window"),
    [(1, 1, 1, 1, 1, None), (3, 64, 64, 64, 64, None), (2, 45, 77, 13, 35, 6), (1, 131, 131, 40, 8, None)],
)
def test_attention_and_its_gradients_are_those_of_xla(groups, queries, keys, key_size, value_size, window):
    """The case with a window has sinks too."""
    key_slots = shuffled_slots(keys, seed=keys)
    query_slots = Slots(*(field[:, -queries:] for field in key_slots))
    query = normal(2, 2, groups, queries, key_size) * 2 * key_size**-0.5
    inputs = query, normal(2, 2, keys, key_size, seed=1), normal(2, 2, keys, value_size, seed=2)
    inputs += (3 * normal(2, groups, seed=4),) if window else ()
    cotangent = normal(2, 2, groups, queries, value_size, seed=3)
    is_real = (query_slots.example != PADDING)[:, None, None, :, None]

    def run(*inputs):
        def calling(kernel):
            return lambda *x: kernel(*x[:3], query_slots, key_slots, window, *x[3:])

        expected = with_gradients(lambda *x: calling(dense)(*x) * is_real, inputs, cotangent)
        attends = map(calling, every_kernel())
        return expected, [with_gradients(attend, inputs, cotangent) for attend in attends]

    expected, results = jax.jit(run)(*inputs)
    for found in results:
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=5e-5)


def test_attention_passes_nan_on():
    query, states, slots = normal(1, 1, 1, 2, 8), normal(1, 1, 2, 8), Slots.at(jnp.arange(2)[None], block_size=1)
    for attend in every_kernel():
        assert np.isnan(attend(query * np.nan, states, states, slots, slots)).all()
