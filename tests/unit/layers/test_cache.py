"""The KV cache, against plain lists of what each row has committed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blockzoo
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.kinds import Addresses, CacheSize
from blockzoo.layers.cache.kv_cache import CacheLayout, KVCache
from blockzoo.layers.cache.pages import Pages
from blockzoo.layers.cache.ring import Ring

ROWS, WIDTH, WINDOW = 2, 3, 3
SIZE = CacheSize(ROWS, capacity=24, pages=ROWS * 12, page_size=2, overhang=WIDTH)
LIKE = ((jax.ShapeDtypeStruct((1, 2, 1, 3), "float32"), jax.ShapeDtypeStruct((1, 2, 1, 5), "float32")),)
TABLE = np.random.default_rng(0).permutation(SIZE.pages).reshape(ROWS, -1)
NUMBERS = 1 + np.arange(ROWS * WIDTH, dtype="f").reshape(ROWS, WIDTH)


def unwritten(kind):
    """Its pages hold NaN, as those of a failed request may."""
    layout = CacheLayout.fit((kind,), SIZE)
    buffers = jax.tree.map(lambda like: jnp.full_like(like, np.nan), layout.shapes(LIKE))
    return KVCache(layout, buffers, Addresses(TABLE, np.arange(ROWS), np.zeros(ROWS, int)))


@partial(jax.jit, static_argnames=("window", "is_chain"))
def one_pass(cache, numbers, accepted, window=None, is_chain=True):
    """Write slots whose keys hold these numbers, and whose values their negatives. Also returns what each sees."""
    slots = Slots.at(cache.length[:, None] + jnp.arange(WIDTH), 1)
    new = tuple(jnp.tile(sign * numbers[:, None, :, None], (1, 2, 1, size)) for sign, size in ((1, 3), (-1, 5)))
    layer, (keys, values) = cache.layer(0).update(new)
    is_seen = slots.sees(layer.held(cache.keys(slots), WIDTH), window)
    after = cache.after(slots, (layer.states,)).commit(accepted, is_chain=is_chain)
    return after, is_seen, keys[:, 1, :, 2], values[:, 0, :, 4]


@pytest.mark.parametrize("is_chain", [True, False])
@pytest.mark.parametrize(("kind", "window"), [(Pages(), None), (Ring(WINDOW), WINDOW)])
@given(st.lists(st.lists(st.booleans(), min_size=ROWS * WIDTH, max_size=ROWS * WIDTH), min_size=3, max_size=8))
def test_a_slot_sees_what_its_row_has_committed(kind, window, is_chain, passes):
    cache = unwritten(kind)
    assert cache.layout.kinds == (kind,)
    committed = [[] for _ in range(ROWS)]
    for count, marks in enumerate(passes):
        numbers = NUMBERS + count * NUMBERS.size
        accepted = np.reshape(marks, numbers.shape)
        accepted = accepted.cumprod(axis=1).astype(bool) if is_chain else accepted
        cache, *seen = one_pass(cache, numbers, accepted, window, is_chain)
        is_seen, keys, values = map(np.asarray, seen)
        assert np.isfinite(keys).all() and (keys == -values).all()
        for row, old in enumerate(committed):
            for slot in range(WIDTH):
                expected = [*old, *numbers[row, : slot + 1]]
                assert sorted(keys[row, is_seen[row, slot]]) == expected[-(window or 0) :]
            old.extend(numbers[row, accepted[row]])


def test_rows_read_a_shared_page_in_place():
    accepted = np.ones_like(NUMBERS, bool)
    first = one_pass(unwritten(Pages()), NUMBERS, accepted)[0]
    table = TABLE.copy()
    table[1, 0] = table[0, 0]
    forked = KVCache(first.layout, first.layers, Addresses(table, np.arange(ROWS), np.array([3, 2])))
    _, is_seen, keys, _ = one_pass(forked, 10 * NUMBERS, accepted)
    assert [keys[row, is_seen[row, -1]].tolist() for row in (0, 1)] == [[1, 2, 3, 10, 20, 30], [1, 2, 40, 50, 60]]


@pytest.mark.parametrize("kind", [Pages(), Ring(WINDOW)])
def test_a_row_that_pads_a_batch_writes_nothing(kind):
    cache = unwritten(kind)
    nowhere = Addresses(np.full_like(TABLE, SIZE.pages), np.full(ROWS, ROWS), cache.length)
    after = one_pass(KVCache(cache.layout, cache.layers, nowhere), NUMBERS, np.ones_like(NUMBERS, bool))[0]
    assert all(np.isnan(buffer).all() for buffer in after.layers[0])


def test_only_the_layers_without_a_window_grow_with_the_context(checkpoint):
    model = blockzoo.load(checkpoint("gemma3"))
    for pages in (4, 256):
        layout = CacheLayout.fit(model.model.cache_kinds, CacheSize(1, 16 * pages, pages, 16, overhang=20))
        assert [value.shape[0] for _, value in layout.shapes(model.cached_states())] == [2, pages]


def test_the_latent_cache_holds_one_small_vector_a_token(checkpoint):
    states = blockzoo.load(checkpoint("deepseek")).cached_states()
    assert [array.shape for array in jax.tree.leaves(states)] == [(1, 1, 1, 12 + 8)] * 2
