"""The gated delta rule, over chains, trees and canvases. A head keeps a matrix S, and each slot takes one step:

    S <- exp(g) S,    u = b (v - S^T k),    S <- S + k u^T,    output = S^T q

A slot starts from its parent's S. Mamba-2 is the case u = v. For a group of slots that start from S0, let G_i be the
sum of g over i and its ancestors, and D_ij = exp(G_i - G_j) where j is i or an ancestor of i, and else 0. Then

    (I + diag(b) strictly_lower(D * K K^T)) U = diag(b) (V - diag(exp G) K S0)
    O   = diag(exp G) Q S0 + (D * Q K^T) U
    S_i = exp(G_i) S0 + the sum over j of D_ij k_j u_j^T

Everything is float32. The private functions take one head of one row.
Shapes: b rows, n slots, h key heads, H value heads (a multiple of h), d key size, e value size, t entries of a tail.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts import ancestry
from blockzoo.contracts.slots import CLEAN, Slots


class Steps(NamedTuple):
    query: Array  # [b, n, h, d]
    key: Array  # [b, n, h, d]
    value: Array  # [b, n, H, e]
    decay: Array  # [b, n, H]: g, which is at most 0
    rate: Array | None  # [b, n, H]: b; None makes u = v


class Memory(NamedTuple):
    """What decoding keeps for its rows: a state, and the tail of steps after it. Position p is in entry p modulo t."""

    state: Array  # [rows, H, d, e]
    key: Array  # [rows, h, t, d]
    update: Array  # [rows, H, t, e]: u
    decay: Array  # [rows, H, t, 1]


class Span(NamedTuple):
    """[b] each: which part of a `Memory` a pass works on."""

    row: Array  # one past the last takes no writes
    folded: Array  # the state holds the tokens before this position; at 0 it counts as zeros, whatever is stored
    fold_to: Array  # and is to hold those before this one
    length: Array  # the tail holds the rest, up to here, and the pass's slots are written after those


class _Weights(NamedTuple):
    """The part of the formula that needs no state."""

    fade: Array  # [n, 1]: exp G
    between: Array  # [n, n]: D
    scores: Array  # [n, n]: D * Q K^T
    solver: Array | None  # [n, n]: gives U from V - diag(exp G) K S0


class _Chunk(NamedTuple):
    """Consecutive slots in reading order. They start from two states: the last slot's, and the last clean slot's."""

    ancestors: Array  # [n, n]
    starts: Array  # [n, 2]: which of the two each slot descends from, if any
    ends: Array  # [2, n]: the slot that gives each of the two to the next chunk, if any


def over_rows(steps: Steps, slots: Slots, chunk: int) -> Array:
    """The outputs [b, n, H, e] of whole rows, `chunk` slots at a time. Memory is linear in the length."""

    def of_row(steps: Steps, row: Slots) -> Array:
        length = len(row.position)
        size = min(chunk, length)
        order = ancestry.reading_order(row)
        index = jnp.pad(order, (0, -length % size), constant_values=ancestry.NONE)
        ordered = jax.tree.map(lambda x: x[index.reshape(-1, size)], steps)
        outputs = _for_each_head(partial(_in_chunks, _chunks(ancestry.taken(row, index), size)), ordered, axis=2)
        return jnp.moveaxis(outputs, 0, 2).reshape(-1, *steps.value.shape[1:])[order.argsort()]

    # If the slots are constants, XLA would take long to work the chunks out while it compiles.
    return jax.vmap(of_row)(steps, jax.lax.optimization_barrier(slots))


def from_memory(steps: Steps, ancestors: Array, memory: Memory, span: Span) -> tuple[Array, Memory]:
    """The outputs [b, n, H, e] of a decoding pass, and the memory after it. A slot must come after its `ancestors`."""

    def of_row(steps: Steps, ancestors: Array, own: Memory, span: Span) -> tuple[Array, Array, Array]:
        own = own._replace(key=own.key.repeat(len(own.state) // len(own.key), axis=0))
        return _for_each_head(partial(_after_tail, ancestors, span), steps, own, axis=1)

    own = jax.tree.map(lambda buffer: buffer.at[span.row].get(mode="clip"), memory)
    outputs, updates, state = jax.vmap(of_row)(steps, ancestors, own, span)
    return outputs.swapaxes(1, 2), Memory(
        memory.state.at[span.row].set(state, mode="drop"),
        appended(memory.key, steps.key, span.row, span.length),
        appended(memory.update, updates.swapaxes(1, 2), span.row, span.length),
        appended(memory.decay, steps.decay[..., None], span.row, span.length),
    )


def appended(tail: Array, new: Array, row: Array, length: Array) -> Array:
    """The tail [rows, heads, t, size], with `new` [b, n, heads, size] written after each row's `length` entries."""
    entry = (length[:, None] + jnp.arange(new.shape[1])) % tail.shape[2]
    return tail.at[row[:, None], :, entry].set(new, mode="drop")


def _for_each_head(function: Callable[..., Any], steps: Steps, *others: Any, axis: int) -> Any:
    """Maps over the heads, which are at `axis` in `steps`, and first in the `others` and in the results.

    The value heads of one key head share the products of its queries and keys.
    """
    heads = steps.key.shape[axis]

    def grouped(x: Array, axis: int) -> Array:
        return x.reshape(*x.shape[:axis], heads, -1, *x.shape[axis + 1 :])

    steps = Steps(steps.query, steps.key, *jax.tree.map(partial(grouped, axis=axis), steps[2:]))
    first = (0,) * len(others)
    in_group = jax.vmap(function, (Steps(None, None, axis, axis, axis), *first))  # type: ignore[arg-type]
    results = jax.vmap(in_group, (axis, *first))(steps, *jax.tree.map(partial(grouped, axis=0), others))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def _weights(steps: Steps, ancestors: Array) -> _Weights:
    identity = jnp.eye(len(ancestors))
    on_path = ancestors | (identity > 0)
    decays = jnp.where(on_path, steps.decay, 0)
    # Each G_i - G_j is summed by itself. As a difference, it would lose the digits that a large G takes.
    between = jnp.where(on_path, jnp.exp(jnp.matmul(decays, ancestors.astype(jnp.float32), precision="highest")), 0)
    solver = None
    if steps.rate is not None:
        lower = jnp.where(ancestors, steps.rate[:, None] * between * (steps.key @ steps.key.T), 0)
        solver = _unit_inverse(lower) * steps.rate
    return _Weights(jnp.exp(decays.sum(axis=1, keepdims=True)), between, between * (steps.query @ steps.key.T), solver)


@jax.custom_jvp
def _unit_inverse(lower: Array) -> Array:
    """The inverse of I plus a strictly lower matrix, from those of its diagonal blocks, which double in size.

    `solve_triangular` can hang on a CPU: each of its calls waits for the pool of threads that it runs on.
    """
    index = np.arange(len(lower))
    inverse = jnp.eye(len(lower))
    for level in range((len(lower) - 1).bit_length()):
        joins_two_blocks = (index[:, None] ^ index) >> level == 1
        inverse -= _sandwich(inverse, jnp.where(joins_two_blocks, lower, 0))
    # A step of Newton's method takes back the rounding that the levels have added up.
    residual = jnp.eye(len(lower)) - inverse - jnp.matmul(lower, inverse, precision="highest")
    return inverse + jnp.matmul(inverse, residual, precision="highest")


@_unit_inverse.defjvp
def _unit_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_inverse(*primals)
    return inverse, -_sandwich(inverse, *tangents)


def _sandwich(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision="highest"), outer, precision="highest")


def _outputs(steps: Steps, weights: _Weights, recall: Callable[[Array], Array]) -> tuple[Array, Array]:
    """O and U. `recall` multiplies each slot's vector by the state that the slot starts from."""
    updates = steps.value
    if weights.solver is not None:
        updates = weights.solver @ (updates - weights.fade * recall(steps.key))
    return weights.fade * recall(steps.query) + weights.scores @ updates, updates


def _chunks(ordered: Slots, size: int) -> _Chunk:
    """All chunks of a row that is in reading order, along a first axis."""
    slots = Slots(*(field.reshape(-1, size) for field in ordered))
    after_last, after_clean = jnp.unstack(
        ancestry.ancestors(slots, ancestry.taken(ordered, ancestry.predecessors(ordered)[::size])), axis=-1
    )
    index = jnp.arange(size)
    last_clean = jnp.where(slots.canvas == CLEAN, index, ancestry.NONE).max(axis=1)
    ends = jnp.stack([jnp.full_like(last_clean, size - 1), last_clean], axis=1)[..., None] == index
    return _Chunk(ancestry.ancestors(slots, slots), jnp.stack([after_last, after_clean & ~after_last], axis=-1), ends)


def _in_chunks(chunks: _Chunk, steps: Steps) -> Array:
    """Only the two states pass from chunk to chunk, so a canvas of any size needs no state of its own."""

    def through(states: Array, inputs: tuple[_Chunk, Steps, _Weights]) -> tuple[Array, Array]:
        chunk, steps, weights = inputs

        def recall(vectors: Array) -> Array:
            return jnp.hstack([vectors * start[:, None] for start in chunk.starts.T]) @ jnp.vstack(states)

        outputs, updates = _outputs(steps, weights, recall)
        at_ends = partial(jnp.einsum, "sn,nx->sx", chunk.ends.astype(jnp.float32), precision="highest")
        kept = at_ends(weights.fade * chunk.starts) + jnp.diag(~chunk.ends.any(axis=1))
        added = jnp.einsum("snd,ne->sde", at_ends(weights.between)[..., None] * steps.key, updates)
        return kept[:, :1, None] * states[0] + kept[:, 1:, None] * states[1] + added, outputs

    zeros = jnp.zeros((2, steps.key.shape[-1], steps.value.shape[-1]))
    return jax.lax.scan(through, zeros, (chunks, steps, jax.vmap(_weights)(steps, chunks.ancestors)))[1]


def _after_tail(ancestors: Array, span: Span, steps: Steps, memory: Memory) -> tuple[Array, Array, Array]:
    """O, U, and the state to store. Entries that are not in use may hold NaN."""
    position = span.folded + (jnp.arange(len(memory.key)) - span.folded) % len(memory.key)

    def state_before(end: Array) -> Array:
        key, update, decay = (jnp.where(position[:, None] < end, x, 0) for x in memory[1:])
        later_decay = jnp.where(position[:, None] < position, decay[:, 0], 0).sum(axis=1, keepdims=True)
        stored = jnp.where(span.folded > 0, memory.state, 0)
        return jnp.exp(decay.sum()) * stored + (jnp.exp(later_decay) * key).T @ update

    start = state_before(span.length)
    return *_outputs(steps, _weights(steps, ancestors), lambda vectors: vectors @ start), state_before(span.fold_to)
