"""The 4-bit format and its kernels, against slow spellings in NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blockzoo.ops.cpu import native
from blockzoo.ops.int4 import to_int4
from blockzoo.ops.matmul import plain_matmul
from blockzoo.ops.quantized import Int8Weight, OneOf, checksum_of

SHAPE = 48, 96


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def widened(weight):
    return np.asarray(weight.astype(jnp.float32), float)


def by_range(weight):
    """The usual rounding: 16 even steps from each group's least value to its largest, with exact scales."""
    groups = weight.reshape(len(weight), -1, 32)
    low, step = groups.min(-1, keepdims=True), np.ptp(groups, axis=-1, keepdims=True) / 15
    return (np.round((groups - low) / step) * step + low).reshape(weight.shape)


def kernels_that(*, round_inputs):
    sets = native.usable_instruction_sets() if jax.default_backend() == "cpu" else ()
    return [native.NativeKernels(name, threads, round_inputs) for name in sets for threads in (1, 3)]


def test_the_layout_is_as_documented():
    weight = jax.tree.map(np.asarray, to_int4(normal(*SHAPE)))
    expected = np.zeros(SHAPE)
    for output, column in itertools.product(*map(range, SHAPE)):
        (block, row), (group, entry) = divmod(output, 16), divmod(column, 32)
        byte = weight.values[block, group, entry % 16 // 4 * 64 + row * 4 + entry % 4]
        step, zero = weight.groups[block, group, [row, 16 + row]].astype(float)
        scale = weight.row_scales[output] * weight.column_scales[column]
        expected[output, column] = scale * step * ((byte >> 4 if entry >= 16 else byte & 15) - zero / 16)
    np.testing.assert_allclose(widened(weight), expected, atol=1e-6)
    assert 8 * (weight.values.size + weight.groups.size) == 4.5 * expected.size


def test_it_rounds_more_finely_than_by_the_range_and_most_in_small_columns():
    weight = normal(*SHAPE)
    assert (widened(to_int4(weight)) - weight).std() < 0.97 * (by_range(weight) - weight).std()
    weight[:, ::8] *= 0.05
    ours, usual = ((x - weight)[:, ::8].std() for x in (widened(to_int4(weight)), by_range(weight)))
    assert ours < 0.1 * usual


def test_the_native_kernels_round_as_xla_does_but_for_ties():
    stack = normal(3, *SHAPE) ** 3
    expected = to_int4(stack)
    for kernels in kernels_that(round_inputs=False):
        found = to_int4(stack, kernels)
        np.testing.assert_allclose(found.row_scales, expected.row_scales, rtol=1e-4)
        assert np.mean(found.groups == expected.groups) > 0.99 and np.mean(found.values == expected.values) > 0.999


def test_zeros_stay_and_nan_shows():
    for kernels in (None, *kernels_that(round_inputs=False)):
        weight = normal(*SHAPE)
        weight[3], weight[:, 7], weight[5, 32:64] = 0, 0, 0
        assert np.abs(widened(to_int4(weight, kernels))[weight == 0]).max() < 1e-3
        assert np.abs(widened(to_int4(weight * 0, kernels))).max() < 1e-20
        weight[9, 9] = np.nan
        assert np.isnan(widened(to_int4(weight, kernels))[9, 9])


def test_a_matrix_without_whole_blocks_keeps_8_bits_and_both_keep_their_checksum():
    odd, whole = normal(48, 40), normal(*SHAPE)
    assert isinstance(to_int4(odd), Int8Weight)
    assert all(checksum_of(to_int4(x)) == checksum_of(x) for x in (odd, whole))


@pytest.mark.parametrize("tokens", [1, 11])
def test_products_with_one_of_a_stack(tokens):
    x, stack = normal(tokens, 96), to_int4(normal(3, *SHAPE, seed=1) * np.logspace(-1, 0, 96, dtype="f"))
    scales = np.asarray(stack.column_scales[2])
    groups = (x * scales).reshape(tokens, -1, 32)
    unit = np.abs(groups).max(-1, keepdims=True) / np.float32(127)
    in_8_bits = (np.round(groups / unit) * unit).reshape(x.shape) / scales
    exact = [plain_matmul, *(kernels.matmul for kernels in kernels_that(round_inputs=False))]
    rounding = [kernels.matmul for kernels in kernels_that(round_inputs=True)]
    for matmuls, inputs in ((exact, x), (rounding, in_8_bits)):
        for matmul in matmuls:
            np.testing.assert_allclose(matmul(x, OneOf(stack, jnp.int32(2))), inputs @ widened(stack)[2].T, atol=1e-5)


@pytest.mark.parametrize("round_inputs", [False, True])
def test_a_token_does_not_depend_on_its_company(round_inputs):
    x, weight = normal(11, 96), to_int4(normal(*SHAPE))
    x[1, 5], x[2, 63], x[9:] = np.nan, -np.inf, 0
    for kernels in kernels_that(round_inputs=round_inputs):
        together = np.asarray(kernels.matmul(x, weight))
        np.testing.assert_array_equal(together[5], kernels.matmul(x[5], weight))
        assert not np.isfinite(together[1:3]).any() and not together[9:].any()
