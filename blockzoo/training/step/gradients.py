"""The gradient of a whole batch, accumulated so that the split into microbatches cannot change it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.data.batches.batch import Batch, slots_of
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Objective
from blockzoo.sharding.mesh import ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import constrain
from blockzoo.training.step.balancing import balance_loss, pooled_load

T = TypeVar("T")


class Gradient(NamedTuple):
    loss: Array  # the objective's mean loss, without the balance loss
    of_params: Any
    loads: dict[int, Array]  # by layer: how often each expert was chosen
    metrics: dict[str, Array]  # the means of the objective's own metrics
    weight: Array  # what the sums were divided by


def batch_gradient(
    objective: Objective,
    model_of: Callable[[Any], LanguageModel],
    params: Any,
    batch: Batch,
    micro_batch_size: int,
    balance_weight: float = 0,
) -> Gradient:
    """The gradient of the batch's mean loss. Each microbatch's loss is divided by the weight of the whole batch."""
    batch = objective.weighted(batch)
    over_batch = partial(summed, batch=batch, micro_batch_size=micro_batch_size, stops_early=objective.skips_empty_rows)
    known = objective.weight(batch)
    # Unless the weight depends on the model, the compiler keeps nothing else of this pass.
    weight: Any = over_batch(lambda part: objective.loss(model_of(params), part).weight) if known is None else known
    real_slots = jnp.sum(batch["validity_mask"])
    load = None
    if balance_weight and micro_batch_size < len(batch["token_ids"]):
        # The balance loss is the batch's mean load times its mean score. A pass without gradients finds the load.
        model = model_of(params)
        load = over_batch(lambda part: pooled_load(model.run(part["token_ids"], slots_of(part)).routing))

    def share_of_loss(params: Any, part: Batch) -> tuple[Array, tuple]:
        loss = objective.loss(model_of(params), part)
        share, metrics = jax.tree.map(lambda x: x / jnp.where(weight > 0, weight, 1), (loss.total, loss.metrics))
        minimised = share
        if balance_weight and loss.routing:
            minimised += balance_weight * (weight > 0) * balance_loss(loss.routing, real_slots, load)
        return minimised, (share, {layer: routed.load for layer, routed in loss.routing.items()}, metrics)

    of_params, (mean_loss, loads, metrics) = over_batch(
        lambda part: jax.grad(share_of_loss, has_aux=True)(params, part)
    )
    return Gradient(mean_loss, of_params, loads, metrics, weight)


def summed(function: Callable[[Batch], T], batch: Batch, micro_batch_size: int, *, stops_early: bool) -> T:
    """The sum of a function's results over the microbatches, one at a time.

    With `stops_early`, empty microbatches are skipped. They must all come last.
    """
    rows = len(batch["token_ids"])
    if micro_batch_size >= rows:
        return function(batch)

    def split(field: Array) -> Array:  # a row of zeros is padding
        padded = jnp.pad(field, [(0, -rows % micro_batch_size), (0, 0)])
        return constrain(padded.reshape(-1, micro_batch_size, field.shape[1]), WHOLE, ROWS, SLOTS)

    parts = jax.tree.map(split, batch)
    traced_once = jax.jit(function, inline=True)
    shapes = traced_once.eval_shape(jax.tree.map(lambda field: field[0], parts))
    zeros = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    count = parts["validity_mask"].any(axis=(1, 2)).sum() if stops_early else len(parts["token_ids"])

    def add(index: Array, sums: T) -> T:
        return jax.tree.map(jnp.add, sums, traced_once(jax.tree.map(lambda field: field[index], parts)))

    return jax.lax.fori_loop(0, count, add, zeros)
