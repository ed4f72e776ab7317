"""The loss of a draft head: the KL divergence of each draft's distribution from the base's, a few canvases at a time.

A slot's weight may depend on how well the slots of its canvas did, so a chunk holds whole canvases. As in
`cross_entropy`, a chunk's gradient is taken while its logits exist, and empty chunks are skipped.
Shapes: b rows, n canvases in a row, k drafts of a canvas, d hidden size, r rank, v draft vocabulary, c candidates.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.ops.backend import Backend
from blockzoo.ops.cross_entropy import Transform
from blockzoo.ops.matmul import Dot, precision_for
from blockzoo.sharding.mesh import ROWS, SLOTS, WHOLE, current_mesh, device_count
from blockzoo.sharding.specs import constrain

TEACHER_TEMPERATURE = 0.5  # a greedy draft is accepted for being the likeliest token, so the target is sharpened
_LEAST_CHANCE = 0.5  # of passing a slot, so that an untrained head's later slots still learn


class Output(NamedTuple):
    """Hidden states, and how they become logits."""

    hidden: Array  # [b, n, k, d]
    table: Array  # [v, d]; it is not trained
    transform: Transform


class Link(NamedTuple):
    """Scores from the token before each draft: its `query`, times each token's row of `successors`."""

    query: Array  # [b, n, k, r]
    successors: Array  # [v, r]
    candidates: int | None = None  # they rescore only so many of the likeliest tokens; None adds them to all logits


class Targets(NamedTuple):
    labels: Array  # [b, n, k]: the data's tokens, as indices of the draft vocabulary, or -1 outside it
    weights: Array  # [b, n, k]: each slot's fixed weight, which is 0 past the answer's end


class Distilled(NamedTuple):
    total: Array  # the sum of `losses` times the fixed weights
    losses: Array  # [b, n, k], without a gradient
    overlap: Array  # likewise: one less the total variation between the draft's distribution and the base's


def distil(
    student: Output, teacher: Output, link: Link | None, targets: Targets, backend: Backend, *, by_reach: bool
) -> Distilled:
    """With `by_reach`, the gradient follows `reach_weights`.

    The total keeps the fixed weights, so that it falls as a head learns, and so that runs can be compared.
    """
    rows, count, drafts = targets.weights.shape
    mesh = current_mesh()
    dot = backend.dot
    on_each_device = max(backend.loss_chunk * device_count(ROWS, mesh) // (rows * drafts), 1)
    width = min(on_each_device * device_count(SLOTS, mesh), count)
    trained = student.hidden, link and link.query, link and link.successors
    hidden, query, successors = jax.lax.stop_gradient(trained)
    table, teacher_table = jax.lax.stop_gradient([x.table.astype(hidden.dtype) for x in (student, teacher)])

    def in_chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, -count % width)] + [(0, 0)] * (x.ndim - 2))
        return constrain(padded.reshape(rows, -1, width, *x.shape[2:]).swapaxes(0, 1), WHOLE, ROWS, SLOTS)

    def joined(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(rows, -1, *x.shape[3:])[:, :count]

    def of_chunk(hidden: Array, query: Any, teacher_hidden: Array, targets: Targets) -> tuple:
        wanted = jax.nn.log_softmax(teacher.transform(_products(dot, teacher_table, teacher_hidden)), axis=0)

        def minimised(hidden: Array, query: Any, successors: Any) -> tuple[Array, tuple[Array, Array]]:
            own_link = link and Link(query, successors, link.candidates)
            found = _compare(dot, Output(hidden, table, student.transform), own_link, wanted, targets.labels)
            weights = reach_weights(found.chance, targets.weights) if by_reach else targets.weights
            return jnp.sum(found.minimised * weights), (found.losses, found.overlap * (targets.labels >= 0))

        return jax.grad(minimised, (0, 1, 2), has_aux=True)(hidden, query, successors)

    def add_chunk(sums: Any, parts: tuple) -> tuple[Any, tuple]:
        zeros = partial(jax.tree.map, jnp.zeros_like, traced_once.eval_shape(*parts))
        (*by_slot, by_successors), results = jax.lax.cond(parts[-1].weights.any(), lambda: traced_once(*parts), zeros)
        return jax.tree.map(jnp.add, sums, by_successors), (*by_slot, *results)

    traced_once = jax.jit(of_chunk, inline=True)
    sharpened = jax.lax.stop_gradient(teacher.hidden) / TEACHER_TEMPERATURE
    chunks = jax.tree.map(in_chunks, (hidden, query, sharpened, targets))
    with precision_for(hidden.dtype):
        by_successors, by_chunk = jax.lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, successors), chunks)
    by_hidden, by_query, losses, overlap = jax.tree.map(joined, by_chunk)
    losses = jnp.where(targets.weights > 0, losses, 0)
    total = jnp.sum(losses * targets.weights)
    for x, gradient in zip(trained, (by_hidden, by_query, by_successors), strict=True):
        total += 0 if x is None else gradient_only(jnp.sum(x.astype(jnp.float32) * gradient))
    return Distilled(total, losses, overlap)


def reach_weights(chance: Array, fixed: Array) -> Array:
    """[..., k]: each slot's part in the expected count of accepted drafts, as D-PACE has it.

    `chance` is each draft's of being right. A slot counts for every slot from it on that decoding would reach and pass.
    """
    passed = jnp.cumprod(_LEAST_CHANCE + (1 - _LEAST_CHANCE) * chance, axis=-1) * (fixed > 0)
    most = np.arange(1, chance.shape[-1] + 1).sum()  # so that a perfect canvas weighs 1
    return jax.lax.stop_gradient(jax.lax.cumsum(passed, axis=passed.ndim - 1, reverse=True) / most)


def gradient_only(loss: Array) -> Array:
    """Zero, with the gradient of `loss`."""
    return loss - jax.lax.stop_gradient(loss)


class _Comparison(NamedTuple):
    """Each field is [b, n, k]."""

    minimised: Array  # differs from `losses` by a constant, and has the cheaper gradient
    losses: Array
    chance: Array  # the draft's probability of the label
    overlap: Array


def _compare(dot: Dot, student: Output, link: Link | None, wanted: Array, labels: Array) -> _Comparison:
    """`wanted` [v, b, n, k] are the teacher's log-probabilities."""
    products = _products(dot, student.table, student.hidden)
    if link and not link.candidates:
        products += _products(dot, link.successors.astype(link.query.dtype), link.query)
    logits = student.transform(products)
    by_logits = _compare_scores(logits, wanted, labels)
    if not (link and link.candidates):
        return by_logits

    # The selector learns only to rank what it will be shown, and so counts for the teacher's mass on that.
    best = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(jax.lax.stop_gradient(logits), 0, -1), link.candidates)[1], -1, 0)
    scores = jnp.take_along_axis(logits, best, axis=0) + jnp.sum(link.successors[best] * link.query, axis=-1)
    among_best = jnp.take_along_axis(wanted, best, axis=0)
    mass = jnp.exp(among_best).sum(axis=0)
    ranks = jnp.where((best == labels).any(axis=0), (best == labels).argmax(axis=0), -1)
    selected = _compare_scores(scores, jax.nn.log_softmax(among_best, axis=0), ranks)
    return _Comparison(
        by_logits.minimised + mass * selected.minimised,
        by_logits.losses + mass * selected.losses,
        selected.chance,
        mass * selected.overlap,
    )


def _compare_scores(scores: Array, wanted: Array, labels: Array) -> _Comparison:
    log_total = jax.nn.logsumexp(scores, axis=0)
    log_probs = scores - log_total
    target = jnp.exp(wanted)
    of_label = jnp.take_along_axis(scores, jnp.maximum(labels, 0)[None], axis=0)[0] - log_total
    return _Comparison(
        minimised=log_total - jnp.sum(target * scores, axis=0),
        losses=jnp.sum(target * (wanted - log_probs), axis=0),
        chance=jnp.where(labels >= 0, jnp.exp(of_label), 0),
        overlap=jnp.exp(jnp.minimum(log_probs, wanted)).sum(axis=0),
    )


def _products(dot: Dot, table: Array, hidden: Array) -> Array:
    """[v, b, n, k]. On a CPU, XLA takes four times as long for the transposed product."""
    return dot(table, hidden, (1, 3))
