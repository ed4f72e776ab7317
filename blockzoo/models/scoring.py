"""The one scoring head: cross-entropy at scored slots only, a chunk at a time.

The count of chunks follows the data, so a run compiles once and still skips every slot that is not scored.
JAX cannot differentiate such a loop, so the same loop computes the gradients, while it has a chunk's logits at hand.
Shapes: n slots in the batch, c slots in a chunk, d hidden size, v vocabulary.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from blockzoo.contracts.slots import Slots, source_slots
from blockzoo.models.placement import HEADS, ROWS, SLOTS, fitted, per_device, spec


class Scores(NamedTuple):
    total: Array  # the sum of weight times cross-entropy
    per_slot: Array  # [batch, length]: unweighted, 0 where not scored, and without a gradient


def align(hidden: Array, slots: Slots, offset: int) -> Array:
    """Move each output [batch, length, d] to the slot whose token it predicts."""
    return jnp.take_along_axis(hidden, source_slots(slots, offset)[:, :, None], axis=1) if offset else hidden


def score(aligned: Array, unembedding: Array, target_ids: Array, weights: Array) -> Scores:
    """Score target_ids [batch, length] from aligned outputs. Weights are constants: they get no gradient."""
    slots = fitted((ROWS, (*SLOTS, *HEADS)), target_ids.shape)
    totals, per_slot = per_device(_score, (slots, spec(), slots, slots), (slots, slots))(
        aligned, unembedding, target_ids, weights
    )
    return Scores(totals.sum(), per_slot)


def score_logits(aligned: Array, target_ids: Array, weights: Array) -> Scores:
    """The same, for a model that has projected every slot already."""
    losses = optax.softmax_cross_entropy_with_integer_labels(aligned.astype(jnp.float32), target_ids)
    per_slot = jnp.where(weights != 0, losses, 0)
    return Scores(jnp.sum(per_slot * weights), jax.lax.stop_gradient(per_slot))


def _score(aligned: Array, unembedding: Array, target_ids: Array, weights: Array) -> tuple[Array, Array]:
    """One device's total, as [1, 1], and its losses by slot."""
    chunk = min(128 if jax.default_backend() == "cpu" else 1024, max(target_ids.size // 2, 1))
    flat = (aligned.reshape(-1, aligned.shape[-1]), target_ids.ravel(), weights.ravel().astype(jnp.float32))
    padding = -target_ids.size % chunk
    hidden, targets, weights = (jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1)) for x in flat)
    chunks = jnp.argsort(weights == 0, stable=True).reshape(-1, chunk)  # scored slots first
    total, per_slot = _chunked(hidden, unembedding, targets, weights, chunks)
    return total[None, None], jax.lax.stop_gradient(per_slot)[: target_ids.size].reshape(target_ids.shape)


Gradients = tuple[Array, Array]  # of the total, by hidden [n, d] and by unembedding [v, d]


def _sweep(
    hidden: Array, unembedding: Array, targets: Array, weights: Array, chunks: Array, gradients: Gradients | None
) -> tuple[tuple[Array, Array], Gradients | None]:
    table = unembedding.astype(hidden.dtype)

    def add_chunk(index: Array, carry: tuple[Array, Gradients | None]) -> tuple[Array, Gradients | None]:
        losses, gradients = carry
        chosen = chunks[index]
        x, weight = hidden[chosen], weights[chosen]
        logits = jnp.einsum("cd,vd->cv", x, table, preferred_element_type=jnp.float32)
        normaliser = jax.nn.logsumexp(logits, axis=-1)
        target = jnp.take_along_axis(logits, targets[chosen, None], axis=-1)[:, 0]
        losses = losses.at[chosen].set(jnp.where(weight != 0, normaliser - target, 0))
        if gradients is not None:
            error = jnp.exp(logits - normaliser[:, None]) - jax.nn.one_hot(targets[chosen], len(table))
            error = (error * weight[:, None]).astype(x.dtype)
            by_table = jnp.einsum("cv,cd->vd", error, x, preferred_element_type=jnp.float32)
            gradients = gradients[0].at[chosen].set(error @ table), gradients[1] + by_table.astype(unembedding.dtype)
        return losses, gradients

    needed = -(-jnp.count_nonzero(weights) // chunks.shape[1])
    losses, gradients = jax.lax.fori_loop(0, needed, add_chunk, (jnp.zeros_like(weights), gradients))
    return (jnp.sum(losses * weights), losses), gradients


@jax.custom_vjp
def _chunked(hidden: Array, unembedding: Array, targets: Array, weights: Array, chunks: Array) -> tuple[Array, Array]:
    return _sweep(hidden, unembedding, targets, weights, chunks, None)[0]


def _forward(hidden: Array, unembedding: Array, targets: Array, weights: Array, chunks: Array) -> tuple:
    return _sweep(hidden, unembedding, targets, weights, chunks, (jnp.zeros_like(hidden), jnp.zeros_like(unembedding)))


def _backward(gradients: Gradients, cotangents: tuple[Array, Array]) -> tuple:
    return *((gradient * cotangents[0]).astype(gradient.dtype) for gradient in gradients), None, None, None


_chunked.defvjp(_forward, _backward)
