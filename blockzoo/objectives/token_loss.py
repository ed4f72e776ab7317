"""The loss. Causal and diffusion training are one function: they differ in the batch and in the read offset.

A model with a draft head learns from its own base instead.
"""

import jax.numpy as jnp
from jax import Array

from blockzoo.data.batch import Batch, check_batch, slots_of, weights_of
from blockzoo.layers.moe import Routing
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.draft import draft_scores
from blockzoo.ops.cross_entropy import Scores, align


def loss(model: Model, batch: Batch) -> tuple[Array, Array]:
    """The sum of weight times cross-entropy, and the sum of weights.

    Add each up over all microbatches before dividing_axes. The weight is 0 for a batch with nothing to score.
    """
    check_batch(batch, model.diffusion, model.config.vocab_size)
    return scores(model, batch)[0].total, jnp.sum(weights_of(batch))


def scores(model: Model, batch: Batch) -> tuple[Scores, dict[int, Routing]]:
    if isinstance(model, LanguageModel) and model.draft_slots:
        return draft_scores(model, batch), {}
    aligned, routing = aligned_outputs(model, batch)
    return model.score(aligned, batch["target_ids"], weights_of(batch)), routing


def aligned_outputs(model: Model, batch: Batch) -> tuple[Array, dict[int, Routing]]:
    """For each slot, the hidden state that predicts its token."""
    slots = slots_of(batch)
    result = model.run(batch["token_ids"], slots)
    return align(result.hidden, slots, model.grid.offset), result.routing
