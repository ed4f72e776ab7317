"""The convolution and the delta rule on rows, chains, trees and canvases, against one step at a time in float64."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from blockzoo.contracts import ancestry
from blockzoo.contracts.slots import CLEAN, PADDING, Slots
from blockzoo.layers.attention import View
from blockzoo.layers.cache.base import NO_CACHE, ConcatLayer
from blockzoo.layers.cache.kinds import Addresses, CacheSize
from blockzoo.layers.cache.kv_cache import CacheLayout, KVCache
from blockzoo.layers.cache.recurrent import Recurrent
from blockzoo.layers.recurrent import Convolution, delta_rule
from blockzoo.ops.backend import PORTABLE
from blockzoo.ops.cpu import native
from blockzoo.ops.cpu.delta_rule import NativeDeltaRule
from blockzoo.ops.delta_rule import Steps, over_rows

KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, WIDTH = 2, 4, 3, 67, 3  # 67 is a tile of the native kernel, and a rest
SPLITS = np.cumsum([KEY_HEADS * KEY_SIZE, KEY_HEADS * KEY_SIZE, HEADS * VALUE_SIZE, HEADS])
CHANNELS = SPLITS[-1] + HEADS
TAPS = np.random.default_rng(0).normal(0, 0.5, (CHANNELS, 1, WIDTH)).astype("f")
ROW, NODES, PAGE = 40, 5, 4
PLAIN = replace(PORTABLE, recurrent_chunk=4)
both_rules = pytest.mark.parametrize("has_rate", [True, False])


def steps_of(y, has_rate, xp):
    query, key, value, decay, rate = xp.split(xp.tanh(y), SPLITS, axis=-1)
    query, key = (x.reshape(*y.shape[:-1], KEY_HEADS, -1) * KEY_SIZE**-0.5 for x in (query, key))
    return Steps(query, key, value.reshape(*y.shape[:-1], HEADS, -1), -(decay**2), rate**2 if has_rate else None)


def layer(x, view, has_rate):
    convolution = Convolution(CHANNELS, WIDTH)
    convolution.weight.set_value(jnp.asarray(TAPS))
    return delta_rule(steps_of(convolution(x, view), has_rate, jnp), view)


def slowly(path, has_rate):
    """The output of the last of these inputs, which follow each other."""
    inputs = np.concatenate([np.zeros((WIDTH - 1, CHANNELS)), path])
    state = np.zeros((HEADS, KEY_SIZE, VALUE_SIZE))
    for first in range(len(path)):
        step = steps_of((inputs[first : first + WIDTH] * TAPS[:, 0].T).sum(0), has_rate, np)
        query, key = (x.repeat(HEADS // KEY_HEADS, axis=0)[..., None] for x in step[:2])
        state *= np.exp(step.decay)[:, None, None]
        update = step.rate[:, None] * (step.value - (key * state).sum(1)) if has_rate else step.value
        state += key * update[:, None]
    return (query * state).sum(1)


def path_to(slot, parent):
    return [*path_to(parent[slot], parent), slot] if slot >= 0 else []


@st.composite
def rows(draw):
    """Shuffled slots of packed examples with canvases, some longer than a chunk, and the parent of each."""
    slots, parent = [], []
    for example in range(draw(st.integers(1, 2))):
        size, length, first = draw(st.integers(1, 3)), draw(st.integers(1, 8)), len(slots)
        slots += [(example, at, at // size, CLEAN) for at in range(length)]
        parent += [-1, *range(first, first + length - 1)]
        canvases = st.tuples(st.integers(0, length // size), st.integers(1, 6))
        for canvas, (block, count) in enumerate(draw(st.lists(canvases, max_size=2)), 1):
            parent += [first + block * size - 1 if block else -1, *range(len(slots), len(slots) + count - 1)]
            slots += [(example, block * size + at, block, canvas) for at in range(count)]
    parent += [-1] * (ROW - len(slots))
    slots += [(PADDING, 0, 0, CLEAN)] * (ROW - len(slots))
    order = np.random.default_rng(draw(st.integers(0, 9))).permutation(ROW)
    return Slots(*np.array(slots)[order].T[:, None]), np.append(order.argsort(), -1)[np.array(parent)[order]]


@partial(jax.jit, static_argnums=2)
def whole_row(x, slots, has_rate):
    return layer(x, View(slots, slots, NO_CACHE, PLAIN), has_rate)[0], ancestry.parents(Slots(*(f[0] for f in slots)))


@both_rules
@given(rows())
def test_each_slot_of_a_row_continues_from_its_parent(has_rate, row):
    slots, parent = row
    x = np.random.default_rng(1).standard_normal((1, ROW, CHANNELS), "f")
    outputs, found = map(np.asarray, whole_row(x, slots, has_rate))
    assert found.tolist() == parent.tolist()
    np.testing.assert_allclose(outputs, [slowly(x[0, path_to(i, parent)], has_rate) for i in range(ROW)], atol=3e-6)


@partial(jax.jit, static_argnums=0)
def with_gradients(rule, steps, slots, cotangent):
    outputs, pull_back = jax.vjp(lambda steps: rule(steps, slots), steps)
    return outputs, pull_back(cotangent)


IN_CHUNKS = partial(over_rows, chunk=7)


@both_rules
@settings(max_examples=10)
@given(rows(), rows())
def test_the_native_kernel_has_the_outputs_and_gradients_of_the_chunks(has_rate, first, second):
    rng = np.random.default_rng(0)
    steps = steps_of(rng.standard_normal((2, ROW, CHANNELS), "f"), has_rate, np)
    inputs = steps, Slots(*np.hstack([first[0], second[0]])), rng.standard_normal(steps.value.shape, "f")
    expected = jax.tree.leaves(with_gradients(IN_CHUNKS, *inputs))
    for instructions in native.usable_instruction_sets():
        found = with_gradients(NativeDeltaRule(native.NativeKernels(instructions, 2)), *inputs)
        for ours, theirs in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-6 * np.abs(theirs).max())


def test_a_second_training_pass_continues_the_first():
    x = np.random.default_rng(1).standard_normal((1, 15, CHANNELS), "f")
    clean = Slots.at(np.arange(9)[None], 1)
    canvases = Slots.at(np.array([[7, 2]]), 1).draft_canvases(3)

    @jax.jit
    def two_passes(x):
        layer(x[:, :9], first := View(clean, clean, ConcatLayer(()), PLAIN), True)
        return layer(x[:, 9:], View(canvases, clean.joined(canvases), first.cache, PLAIN), True)[0]

    parent = [*range(-1, 8), 6, 9, 10, 1, 12, 13]
    np.testing.assert_allclose(two_passes(x), [slowly(x[0, path_to(i, parent)], True) for i in range(9, 15)], atol=3e-6)


def test_the_memory_of_a_gradient_is_linear_in_the_length():
    def memory(length):
        inputs = np.zeros((1, length, CHANNELS), "f"), Slots(*np.zeros((4, 1, length), int))
        gradient = jax.grad(lambda x, slots: layer(x, View(slots, slots), False).sum())
        return jax.jit(gradient).lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    assert memory(4096) < 8.5 * memory(512)


trees = st.tuples(st.just(-1), *(st.integers(0, node - 1) for node in range(1, NODES)))


@jax.jit
def tree_with_canvases(start, parent):
    nodes = ancestry.tree_slots(start, parent)
    return nodes.joined(nodes._replace(position=nodes.position + 1, block=nodes.block + 1).draft_canvases(2))


def parents_with_canvases(tree):
    return [*tree, *(parent for node in range(NODES) for parent in (node, NODES + 2 * node))]


@given(trees)
def test_a_node_sees_its_ancestors_and_a_canvas_its_anchors(tree):
    slots = tree_with_canvases(np.array([7]), np.array([tree]))
    parent = parents_with_canvases(tree)
    for slot, is_seen in enumerate(np.asarray(slots.sees(slots))[0]):
        last = slot if slot < NODES else slot + 1 - (slot - NODES) % 2  # a canvas sees all of itself
        assert np.flatnonzero(is_seen).tolist() == path_to(last, parent)
        assert slots.position[0, slot] == 6 + len(path_to(slot, parent))


@cache
def decoding(kernel, has_rate):
    """A cache of two rows that holds NaN, and a pass over a tree that then commits."""
    if kernel not in ("xla", *native.usable_instruction_sets()):
        pytest.skip(f"this CPU has no {kernel}")
    backend = PLAIN if kernel == "xla" else replace(PLAIN, delta_rule=native.NativeKernels(kernel, 2).delta_rule)

    def stored():
        one = Slots.at(jnp.zeros((1, 1), int), 1)
        layer(jnp.zeros((1, 1, CHANNELS)), view := View(one, one, ConcatLayer(())), has_rate)
        return (view.cache.states,)

    @jax.jit
    def one_pass(cache, x, parent, accepted):
        slots = tree_with_canvases(cache.length, parent)
        outputs = layer(x, view := View(slots, slots, cache.layer(0), backend), has_rate)
        return cache.after(slots, (view.cache.states,)).commit(accepted, is_chain=False), outputs

    layout = CacheLayout.fit((Recurrent(WIDTH),), CacheSize(2, 64, 0, PAGE, 0, tail=PAGE + 3 * NODES))
    buffers = jax.tree.map(lambda x: jnp.full(x.shape, np.nan).astype(x.dtype), layout.shapes(jax.eval_shape(stored)))
    return KVCache(layout, buffers, Addresses(np.zeros((3, 16), int), np.array([1, 2, 0]), np.zeros(3, int))), one_pass


@both_rules
@pytest.mark.parametrize("kernel", ["xla", *native.INSTRUCTION_SETS[:3]])
@settings(max_examples=5)
@given(st.lists(st.tuples(*[st.tuples(trees, st.integers(-1, NODES - 1))] * 3), min_size=7, max_size=7))
def test_a_tree_continues_what_its_row_has_committed(kernel, has_rate, passes):
    """The second row pads the batch. The others keep a path of each tree, or nothing."""
    cache, one_pass = decoding(kernel, has_rate)
    rng = np.random.default_rng(0)
    committed = [[], [], []]
    for choices in passes:
        x = rng.standard_normal((3, 3 * NODES, CHANNELS), "f")
        accepted = np.array([np.isin(range(NODES), path_to(last, tree)) for tree, last in choices])
        cache, outputs = one_pass(cache, x, np.array([tree for tree, _ in choices]), accepted)
        for row in (0, 2):
            parent = parents_with_canvases(choices[row][0])
            expected = [slowly([*committed[row], *x[row, path_to(i, parent)]], has_rate) for i in range(3 * NODES)]
            np.testing.assert_allclose(np.asarray(outputs)[row], expected, atol=3e-6)
            committed[row] += list(x[row, :NODES][accepted[row]])


def test_the_native_outputs_do_not_depend_on_how_tokens_fall_into_passes():
    empty, one_pass = decoding("portable", True)
    x = np.random.default_rng(0).standard_normal((3, 30, CHANNELS), "f")
    chain = np.tile(np.arange(NODES) - 1, (3, 1))

    def outputs(stride):
        cache = empty
        for first in range(0, 15, stride):
            cache, result = one_pass(cache, x[:, first : first + 15], chain, np.tile(np.arange(NODES) < stride, (3, 1)))
            yield from np.asarray(result)[0, :stride]

    np.testing.assert_array_equal(list(outputs(1)), list(outputs(5)))
