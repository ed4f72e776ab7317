"""The native CPU kernels, against NumPy in float64 and against XLA's kernels."""

import importlib.util
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops import rearrange
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.errors import BlockzooError
from blockzoo.ops.attention.dense import dense
from blockzoo.ops.attention.paged import PagedStates, gathered_attention
from blockzoo.ops.cpu import native
from blockzoo.ops.cpu.products import NativeDot
from blockzoo.ops.matmul import cpu_matmul
from blockzoo.ops.quantized import Int8Weight, OneOf, to_int8

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="they are for CPUs")
STORED = {"float32": jnp.asarray, "bfloat16": lambda weight: jnp.asarray(weight, jnp.bfloat16), "int8": to_int8}


def every_kernel(*, rounds_inputs=False):
    assert native.usable_instruction_sets(), "install blockzoo with a C++ compiler at hand"
    sets = native.usable_instruction_sets()
    return [native.NativeKernels(name, threads, rounds_inputs) for name in sets for threads in (1, 3)]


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
    weight = Int8Weight(jnp.asarray(-np.eye(inputs)[picked], jnp.int8), jnp.uint32(0), jnp.ones(outputs))
    for kernels in every_kernel():
        error = np.abs(kernels.matmul(x, weight) + x[:, picked])
        assert (error <= 2**-22 * np.abs(x).max(axis=1, keepdims=True)).all()


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(1, 7, 5), (6, 193, 33), (5, 9000, 4)])
def test_rounded_inputs_keep_14_bits_and_their_sums_do_not_overflow(tokens, inputs, outputs):
    rng = np.random.default_rng(0)
    x, values = rng.integers(-(2**14) + 1, 2**14, (tokens, inputs)), rng.integers(-127, 128, (outputs, inputs))
    x[0], values[0], values[1] = 2**14 - 2, 127, np.arange(inputs) == 3
    weight = Int8Weight(jnp.asarray(values, jnp.int8), jnp.uint32(0), jnp.ones(outputs))
    floats = normal(tokens, inputs)
    for kernels in every_kernel(rounds_inputs=True):
        np.testing.assert_allclose(kernels.matmul(x.astype("f") / 8, weight), x @ values.T / 8, rtol=1e-6, atol=8)
        together = np.asarray(kernels.matmul(floats, weight))
        assert (np.abs(together[:, 1] - floats[:, 3]) <= 2**-14 * np.abs(floats).max(axis=1)).all()
        np.testing.assert_array_equal(together[-1], kernels.matmul(floats[-1], weight))


@pytest.mark.parametrize("axes", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 3, 2), (307, 70, 401), (13, 2100, 9)])
def test_trainings_products_and_their_gradients(axes, rows, columns, depth):
    left, right, by_result = normal(rows, depth), normal(columns, depth, seed=1), normal(rows, columns, seed=2)

    def laid_out(*matrices):
        return [x if axis else x.T for x, axis in zip(matrices, axes, strict=True)]

    @jax.jit
    def results(left, right, by_result):
        found = [jax.vjp(partial(NativeDot(kernels), axes=axes), left, right) for kernels in every_kernel()]
        return [(result, *pull_back(by_result)) for result, pull_back in found]

    expected = (
        left.astype(float) @ right.T,
        *laid_out(by_result.astype(float) @ right, by_result.T.astype(float) @ left),
    )
    for found in results(*laid_out(left, right), by_result):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("kind", STORED)
def test_a_value_that_is_not_finite_spoils_its_own_token_only(kind):
    x, weight = np.zeros((4, 64), "f"), STORED[kind](normal(32, 64))
    x[1, 5], x[2, 63] = np.nan, -np.inf
    for kernels in every_kernel() + every_kernel(rounds_inputs=True):
        y = np.asarray(kernels.matmul(x, weight))
        assert not y[[0, 3]].any() and not np.isfinite(y[1:3]).any()


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("inputs", [333, 320])
def test_a_tokens_product_has_the_same_bits_in_any_company(kind, inputs):
    x, weight = normal(19, inputs), STORED[kind](normal(301, inputs))
    for name in native.usable_instruction_sets():
        alone, together = native.NativeKernels(name, 1).matmul(x[5], weight), native.NativeKernels(name, 4).matmul
        np.testing.assert_array_equal(together(x, weight)[5], alone)


def in_pages(key, value, filled, page_size):
    """The rows' states in a pool, in shuffled pages."""
    cut = (rearrange(states, "b h (n p) d -> (b n) h p d", p=page_size) for states in (key, value))
    key_pages, value_pages = map(jnp.asarray, cut)
    order = np.random.default_rng(0).permutation(len(key_pages))
    return PagedStates((key_pages[order].mT, value_pages[order]), np.argsort(order).reshape(len(key), -1), filled)


@pytest.mark.parametrize(
    ("groups", "slots", "capacity", "page_size", "key_size", "value_size"),
    [(1, 1, 16, 16, 1, 1), (3, 1, 128, 16, 64, 64), (2, 5, 80, 16, 13, 35), (3, 16, 192, 64, 40, 32)],
)
def test_paged_attention_is_dense_attention_on_the_filled_entries(
    groups, slots, capacity, page_size, key_size, value_size
):
    query, key = normal(2, 2, groups, slots, key_size) * 3 * key_size**-0.5, normal(2, 2, capacity, key_size, seed=1)
    value, filled = normal(2, 2, capacity, value_size, seed=2), np.array([[slots], [capacity - 1]])
    keys = Slots.at(jnp.tile(jnp.arange(capacity), (2, 1)), block_size=1)
    queries = Slots.at(jnp.asarray(filled - slots + np.arange(slots)), block_size=1)
    expected = jax.jit(dense)(query, key, value, queries, keys)
    is_unused = (np.arange(capacity) >= filled)[:, None, :, None]
    key, value = np.where(is_unused, np.nan, key), np.where(is_unused, np.nan, value)
    pages = in_pages(key, value, filled[:, 0], page_size)
    for attend in (gathered_attention, *(kernels.attend for kernels in every_kernel())):
        np.testing.assert_allclose(jax.jit(attend)(query, pages, queries, keys, None, None), expected, atol=2e-5)


def test_attention_stays_finite_without_keys_and_passes_nan_on():
    query, states = normal(1, 1, 1, 16, 8), normal(1, 1, 16, 8)
    pages = in_pages(states, states, np.array([16]), 16)
    slots = Slots.at(jnp.arange(16)[None], block_size=1)
    hidden = slots._replace(example=jnp.full((1, 16), PADDING))
    for kernels in every_kernel():
        assert np.isfinite(kernels.attend(query, pages, slots, hidden, None, None)).all()
        assert not kernels.attend(query, pages, hidden, hidden, None, None).any()  # so padding costs no products
        assert np.isnan(kernels.attend(query * np.nan, pages, slots, slots, None, None)).all()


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
