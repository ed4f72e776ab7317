"""Chunked cross-entropy, which every model and objective shares. Only slots with a loss weight get logits.

A chunk has a fixed capacity, so a run compiles once, and the loop stops after the last chunk that holds a scored slot.
JAX cannot differentiate such a loop, so it computes the gradients while it has a chunk's logits.
On a mesh, devices that share slots each hold a part of the vocabulary, and agree only on a few numbers a slot.
Shapes: n slots in the batch, c slots in a chunk, d hidden size, v vocabulary.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from blockzoo.contracts.slots import Slots, source_slots
from blockzoo.ops.backend import Backend
from blockzoo.ops.matmul import Dot, precision_for
from blockzoo.options.model import MESH_AXES
from blockzoo.sharding.mesh import HEADS, ROWS, SLOTS, STORAGE, current_mesh, device_count
from blockzoo.sharding.specs import dividing_axes, on_each_device, spec

Transform = Callable[[Array], Array]  # a function of each logit alone


class Scores(NamedTuple):
    total: Array  # the sum of weight times cross-entropy
    per_slot: Array  # [batch, length]: unweighted, 0 where not scored, and without a gradient


class _Head(NamedTuple):
    transform: Transform
    dot: Dot
    chunk: int
    axes: tuple[str, ...]  # the mesh axes that split the vocabulary

    def total(self, x: Array) -> Array:
        return jax.lax.psum(x, self.axes) if self.axes else x

    def log_softmax(self, logits: Array) -> Array:
        """The log-softmax over the whole vocabulary, for this device's part [v, c] of the logits."""
        if not self.axes:
            return jax.nn.log_softmax(logits, axis=0)
        shifted = logits - jax.lax.pmax(logits.max(axis=0), self.axes)
        return shifted - jnp.log(self.total(jnp.exp(shifted).sum(axis=0)))


def align(hidden: Array, slots: Slots, offset: int) -> Array:
    """Move each output [batch, length, d] to the slot whose token it predicts."""
    return jnp.take_along_axis(hidden, source_slots(slots, offset)[:, :, None], axis=1) if offset else hidden


def cross_entropy(
    aligned: Array,
    unembedding: Array,
    targets: Array,
    weights: Array,
    backend: Backend,
    transform: Transform = jnp.asarray,
) -> Scores:
    """The loss of aligned hidden states, against token ids [batch, length]. The weights get no gradient."""
    vocabulary = _vocabulary_axes(len(unembedding), weights.size)
    rows, slots = (
        dividing_axes(tuple(axis for axis in axes if axis not in vocabulary), length)
        for axes, length in zip((ROWS, (*SLOTS, *HEADS)), weights.shape, strict=True)
    )
    head = _Head(transform, backend.dot, backend.loss_chunk, vocabulary)
    own = spec(rows, slots)
    specs = (own, spec(vocabulary), own, own), (spec(rows, slots, vocabulary), own)
    totals, per_slot = on_each_device(partial(_on_device, head), *specs)(aligned, unembedding, targets, weights)
    return Scores(totals.sum(), per_slot)


def _vocabulary_axes(vocab_size: int, slot_count: int) -> tuple[str, ...]:
    """The mesh axes that split the vocabulary. If one splits the batch too, the smaller of the two is gathered."""
    mesh = current_mesh()
    axes = dividing_axes(HEADS, vocab_size)
    for axis in STORAGE:
        wider = dividing_axes((*axes, axis), vocab_size)
        gathered = slot_count // device_count([other for other in (*ROWS, *SLOTS) if other not in wider], mesh)
        axes = wider if gathered <= vocab_size // device_count(axes, mesh) else axes
    return axes


def cross_entropy_of_logits(aligned: Array, target_ids: Array, weights: Array) -> Scores:
    """The same loss, for a model that gives logits for every slot."""
    losses = optax.softmax_cross_entropy_with_integer_labels(aligned.astype(jnp.float32), target_ids)
    per_slot = jnp.where(weights != 0, losses, 0)
    return Scores(jnp.sum(per_slot * weights), jax.lax.stop_gradient(per_slot))


def _on_device(head: _Head, aligned: Array, unembedding: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """One device's share of the total, as [1, 1, 1], and its losses by slot."""
    shape = weights.shape
    count = weights.size
    chunk = min(head.chunk, max(count // 2, 1))
    flat = (x.reshape(count, *x.shape[2:]) for x in (aligned, targets, weights.astype(jnp.float32)))
    hidden, targets, weights = (jnp.pad(x, [(0, -count % chunk)] + [(0, 0)] * (x.ndim - 1)) for x in flat)
    chunks = jnp.argsort(weights == 0, stable=True).reshape(-1, chunk)  # scored slots first
    total, per_slot = _chunked(head, hidden, unembedding, targets, weights, chunks)
    return total[None, None, None], jax.lax.stop_gradient(per_slot)[:count].reshape(shape)


def _losses(head: _Head, log_probs: Array, table: Array, targets: Array) -> tuple[Array, Array]:
    """This device's part of the losses [c] of log_probs [v, c], and of the target distributions [v, c]."""
    own = targets - (jax.lax.axis_index(head.axes) * len(table) if head.axes else 0)
    picked = jnp.take_along_axis(log_probs, own[None], axis=0)[0]
    is_held = (own >= 0) & (own < len(table)) if head.axes else True
    return -jnp.where(is_held, picked, 0), jax.nn.one_hot(own, len(table), axis=0)


Gradients = tuple[Array, Array]  # of the total, by hidden [n, d] and by unembedding [v, d]


def _loop_over_chunks(
    head: _Head,
    hidden: Array,
    unembedding: Array,
    targets: Array,
    weights: Array,
    chunks: Array,
    gradients: Gradients | None,
) -> tuple[tuple[Array, Array], Gradients | None]:
    table = unembedding.astype(hidden.dtype)

    def add_chunk(index: Array, carry: tuple[Array, Gradients | None]) -> tuple[Array, Gradients | None]:
        losses, gradients = carry
        chosen = chunks[index]
        x = hidden[chosen]
        weight = weights[chosen]
        # The logits are [v, c]. On a CPU, XLA takes four times as long for the transposed product.
        logits, pull_back = jax.vjp(head.transform, head.dot(table, x, (1, 1)))
        log_probs = head.log_softmax(logits)
        chunk_losses, target = _losses(head, log_probs, table, targets[chosen])
        losses = losses.at[chosen].set(jnp.where(weight != 0, chunk_losses, 0))
        if gradients is not None:
            error = pull_back((jnp.exp(log_probs) - target) * weight)[0].astype(x.dtype)
            by_x = head.dot(error, table, (0, 0)).astype(x.dtype)
            by_table = head.dot(error, x, (1, 0)).astype(unembedding.dtype)
            gradients = gradients[0].at[chosen].set(by_x), gradients[1] + by_table
        return losses, gradients

    needed = -(-jnp.count_nonzero(weights) // chunks.shape[1])
    if head.axes:  # a TPU may hang if only some of its devices enter a collective
        needed = jax.lax.pmax(needed, MESH_AXES)
    with precision_for(hidden.dtype):
        losses, gradients = jax.lax.fori_loop(0, needed, add_chunk, (jnp.zeros_like(weights), gradients))
    return (jnp.sum(losses * weights), head.total(losses)), gradients


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    head: _Head, hidden: Array, unembedding: Array, targets: Array, weights: Array, chunks: Array
) -> tuple[Array, Array]:
    return _loop_over_chunks(head, hidden, unembedding, targets, weights, chunks, None)[0]


def _forward(head: _Head, hidden: Array, unembedding: Array, targets: Array, weights: Array, chunks: Array) -> tuple:
    zeros = jnp.zeros_like(hidden), jnp.zeros_like(unembedding)
    return _loop_over_chunks(head, hidden, unembedding, targets, weights, chunks, zeros)


def _backward(head: _Head, gradients: Gradients, cotangents: tuple[Array, Array]) -> tuple:
    return *((gradient * cotangents[0]).astype(gradient.dtype) for gradient in gradients), None, None, None


_chunked.defvjp(_forward, _backward)
