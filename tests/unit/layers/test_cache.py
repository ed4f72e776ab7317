"""The KV cache, against plain lists of what each row was given."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import blockzoo
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.base import KVCache

ROWS, WIDTH, CAPACITY, WINDOW = 3, 2, 16, 3
LIKE = ((jax.ShapeDtypeStruct((1, 2, 1, 3), "float32"), jax.ShapeDtypeStruct((1, 2, 1, 5), "float32")),)


@jax.jit
def write(cache, numbers):
    """Write slots whose keys hold these numbers, and whose values their negatives. Returns what the last one sees."""
    slots = Slots.at(cache.length[:, None] + jnp.arange(WIDTH), 1)
    new = tuple(jnp.tile(sign * numbers[:, None, :, None], (1, 2, 1, size)) for sign, size in ((1, 3), (-1, 5)))
    layer, (keys, values) = cache.layer(0).update(new)
    return cache.after(slots, (layer.states,)), slots.sees(cache.keys(slots))[:, -1], keys, values


@given(st.lists(st.lists(st.integers(0, 3), min_size=ROWS, max_size=ROWS), max_size=7))
def test_a_row_sees_what_was_written_and_not_trimmed(rounds):
    cache, held = KVCache.allocate(LIKE, ROWS, CAPACITY), [[] for _ in range(ROWS)]
    for count, dropped in enumerate(rounds):
        numbers = 1 + count * ROWS * WIDTH + np.arange(ROWS * WIDTH, dtype="f").reshape(ROWS, WIDTH)
        cache, *seen = write(cache, numbers)
        held = [[*old, *new] for old, new in zip(held, numbers, strict=True)]
        for expected, is_seen, keys, values in zip(held, *map(np.asarray, seen), strict=True):
            assert keys[1, is_seen, 2].tolist() == (-values[0, is_seen, 4]).tolist() == expected

        held = [row[: max(len(row) - drop, 0)] for row, drop in zip(held, dropped, strict=True)]
        cache = cache.trim(jnp.array([len(row) for row in held]))


def test_a_pass_over_some_rows_changes_only_those():
    numbers = 1 + np.arange(ROWS * WIDTH, dtype="f").reshape(ROWS, WIDTH)
    before = write(KVCache.allocate(LIKE, ROWS, CAPACITY), numbers)[0]
    some = KVCache.over(before.layers, jnp.array([2, ROWS]), CAPACITY, 1).trim(jnp.array([1, 0]))
    after, is_seen, keys, _ = write(some, -numbers[:2])
    assert keys[0, 0, is_seen[0], 0].tolist() == [5, -1, -2]
    np.testing.assert_array_equal(after.layers[0][0][:2], before.layers[0][0][:2])


@jax.jit
def write_to_ring(cache, numbers):
    slots = Slots.at(cache.length[:, None] + jnp.arange(WIDTH), 1)
    layer, (keys, _) = cache.layer(0).update(tuple(jnp.tile(numbers[:, None, :, None], (1, 2, 1, n)) for n in (3, 5)))
    is_seen = slots.sees(layer.held(cache.keys(slots), WIDTH), WINDOW)
    return cache.after(slots, (layer.states,)), is_seen, keys[:, 0, :, 0]


@given(st.lists(st.lists(st.integers(0, WIDTH), min_size=ROWS, max_size=ROWS), min_size=4, max_size=8))
def test_a_ring_shows_each_slot_its_window_whatever_was_rolled_back(rounds):
    cache, held = KVCache.allocate(LIKE, ROWS, CAPACITY, sizes=[WINDOW - 1 + WIDTH]), [[] for _ in range(ROWS)]
    for count, dropped in enumerate(rounds):
        numbers = 1 + count * ROWS * WIDTH + np.arange(ROWS * WIDTH, dtype="f").reshape(ROWS, WIDTH)
        cache, *seen = write_to_ring(cache, numbers)
        for old, new, is_seen, keys in zip(held, numbers, *map(np.asarray, seen), strict=True):
            for number, sees in zip(new, is_seen, strict=True):
                old.append(number)
                assert sorted(keys[sees]) == old[-WINDOW:]
        held = [row[: len(row) - drop] for row, drop in zip(held, dropped, strict=True)]
        cache = cache.trim(jnp.array([len(row) for row in held]))


def test_only_the_layers_without_a_window_grow_with_the_context(checkpoint):
    model = blockzoo.load(checkpoint("gemma3"))
    for capacity in (64, 4096):
        cache = jax.eval_shape(partial(model.allocate_cache, 1, capacity, overhang=20))
        assert [value.shape[2] for _, value in cache.layers] == [32, capacity]


def test_the_latent_cache_holds_one_small_vector_a_token(checkpoint):
    cache = jax.eval_shape(lambda: blockzoo.load(checkpoint("deepseek")).allocate_cache(2, 64))
    assert [array.shape for array in jax.tree.leaves(cache.layers)] == [(2, 1, 12 + 8, 64)] * 2
