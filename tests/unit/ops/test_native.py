"""The native CPU kernels, against NumPy in float64 and against XLA's kernels."""

import importlib.util
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.errors import BlockzooError
from blockzoo.ops.attention.dense import dense
from blockzoo.ops.cpu import native
from blockzoo.ops.matmul import cpu_matmul
from blockzoo.ops.quantized import Int8Weight, OneOf, to_int8

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are for CPUs")
STORED = {"float32": jnp.asarray, "bfloat16": lambda weight: jnp.asarray(weight, jnp.bfloat16), "int8": to_int8}


def every_kernel():
    assert native.usable_instruction_sets(), "install blockzoo with a C++ compiler at hand"
    return [native.NativeKernels(name, threads) for name in native.usable_instruction_sets() for threads in (1, 3)]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


@pytest.mark.parametrize("kind", STORED)
@settings(max_examples=8)
@given(tokens=st.integers(1, 20), inputs=st.sampled_from([1, 7, 16, 37, 96, 577]), outputs=st.integers(1, 200))
@example(tokens=37, inputs=576, outputs=70)
def test_products_of_any_shape(kind, tokens, inputs, outputs):
    x, stack = normal(1, tokens, inputs), STORED[kind](normal(3, outputs, inputs, seed=1))
    expected = x.astype(float) @ np.asarray(stack.astype(jnp.float32), float)[2].T

    def products(x, stack, index):
        matmuls = [cpu_matmul, *(kernels.matmul for kernels in every_kernel())]
        return [matmul(x, weight) for matmul in matmuls for weight in (stack[2], OneOf(stack, index))]

    for found in jax.jit(products)(x, stack, 2):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 32, 32), (6, 96, 33), (16, 576, 200), (75, 64, 95)])
def test_bfloat16_weights_keep_every_bit_of_x(tokens, inputs, outputs):
    """These shapes reach AMX, which splits x. Each output picks one input, so no sum rounds."""
    x = normal(tokens, inputs) * np.logspace(-20, 20, inputs, dtype="f")
    picked = np.random.default_rng(1).integers(inputs, size=outputs)
    weight = jnp.asarray(-2 * np.eye(inputs)[picked], jnp.bfloat16)
    for kernels in every_kernel():
        np.testing.assert_array_equal(kernels.matmul(x, weight), -2 * x[:, picked])


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 64, 32), (6, 192, 33), (75, 128, 95)])
def test_int8_weights_keep_22_bits_of_a_tokens_largest_input(tokens, inputs, outputs):
    """These shapes reach AMX, which turns x into integers. Each output picks one input."""
    x = (
        normal(tokens, inputs)
        * np.logspace(-3, 3, inputs, dtype="f")
        * np.logspace(-20, 20, tokens, dtype="f")[:, None]
    )
    picked = np.arange(inputs - outputs, inputs)
    weight = Int8Weight(jnp.asarray(-np.eye(inputs)[picked], jnp.int8), jnp.ones(outputs), jnp.uint32(0))
    for kernels in every_kernel():
        error = np.abs(kernels.matmul(x, weight) + x[:, picked])
        assert (error <= 2**-22 * np.abs(x).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize("kind", STORED)
def test_a_value_that_is_not_finite_spoils_its_own_token_only(kind):
    x, weight = np.zeros((4, 64), "f"), STORED[kind](normal(32, 64))
    x[1, 5], x[2, 63] = np.nan, -np.inf
    for kernels in every_kernel():
        y = np.asarray(kernels.matmul(x, weight))
        assert not y[[0, 3]].any() and not np.isfinite(y[1:3]).any()


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("inputs", [333, 320])
def test_a_tokens_product_has_the_same_bits_in_any_company(kind, inputs):
    x, weight = normal(19, inputs), STORED[kind](normal(301, inputs))
    for name in native.usable_instruction_sets():
        alone, together = native.NativeKernels(name, 1).matmul(x[5], weight), native.NativeKernels(name, 4).matmul
        np.testing.assert_array_equal(together(x, weight)[5], alone)


@pytest.mark.parametrize(
    ("groups", "slots", "capacity", "key_size", "value_size"),
    [(1, 1, 3, 1, 1), (3, 1, 128, 64, 64), (2, 5, 77, 13, 35), (3, 16, 200, 40, 32)],
)
def test_attention_is_that_of_xla_and_reads_only_the_filled_cache(groups, slots, capacity, key_size, value_size):
    query, key = normal(2, 2, groups, slots, key_size) * 3 * key_size**-0.5, normal(2, 2, capacity, key_size, seed=1)
    value, filled = normal(2, 2, capacity, value_size, seed=2), np.array([[slots], [capacity - 1]])
    keys = Slots.at(jnp.tile(jnp.arange(capacity), (2, 1)), block_size=1)
    queries = Slots.at(jnp.asarray(filled - slots + np.arange(slots)), block_size=1)
    expected = jax.jit(dense)(query, key, value, queries, keys)
    is_unused = (np.arange(capacity) >= filled)[:, None, :, None]
    key, value = np.where(is_unused, np.nan, key), np.where(is_unused, np.nan, value)
    for kernels in every_kernel():
        np.testing.assert_allclose(jax.jit(kernels.attend)(query, key, value, queries, keys), expected, atol=2e-5)


def test_attention_stays_finite_without_keys_and_passes_nan_on():
    query, states = normal(1, 1, 1, 2, 8), normal(1, 1, 2, 8)
    slots = Slots.at(jnp.arange(2)[None], block_size=1)
    hidden = slots._replace(example=jnp.full((1, 2), PADDING))
    for kernels in every_kernel():
        assert np.isfinite(kernels.attend(query, states, states, slots, hidden)).all()
        assert np.isnan(kernels.attend(query * np.nan, states, states, slots, slots)).all()


def test_concurrent_calls_get_their_own_results():
    matmul, weight = jax.jit(every_kernel()[-1].matmul), normal(256, 256)

    def is_right(seed):
        x = normal(2, 256, seed=seed)
        return np.allclose(matmul(x, weight), x @ weight.T, atol=1e-3)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))


def test_without_the_library_one_note_says_so(monkeypatch, caplog):
    monkeypatch.setattr(native, "usable_instruction_sets", native.cache(native.usable_instruction_sets.__wrapped__))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with caplog.at_level(logging.WARNING):
        assert native.choose_kernels() is native.choose_kernels() is None
    assert ["C++ compiler" in message for message in caplog.messages] == [True]


def test_a_variable_picks_the_kernels(monkeypatch):
    monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "portable")
    assert native.choose_kernels().instructions == "portable"
    monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "xla")
    assert native.choose_kernels() is None
    monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "neon")
    with pytest.raises(BlockzooError, match="Choose from: portable"):
        native.choose_kernels()
