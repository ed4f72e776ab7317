"""The cross-entropy of a batch's scored tokens.

Causal and block-diffusion training share it. They differ only in the batch, and in which output predicts a token.
"""

import jax.numpy as jnp
from jax import Array

from blockzoo.data.batch import Batch, check_batch, slots_of, weights_of
from blockzoo.layers.moe import Routing
from blockzoo.models.base import Model
from blockzoo.ops.cross_entropy import Scores, align


def loss(model: Model, batch: Batch) -> tuple[Array, Array]:
    """The sum of weight times cross-entropy, and the sum of weights.

    Add each up over all microbatches before dividing. The weight is 0 for a batch with nothing to score.
    """
    check_batch(batch, model.diffusion, model.config.vocab_size)
    return token_scores(model, batch)[0].total, jnp.sum(weights_of(batch))


def token_scores(model: Model, batch: Batch) -> tuple[Scores, dict[int, Routing]]:
    aligned, routing = aligned_outputs(model, batch)
    return model.score(aligned, batch["target_ids"], weights_of(batch)), routing


def aligned_outputs(model: Model, batch: Batch) -> tuple[Array, dict[int, Routing]]:
    """For each slot, the hidden state that predicts its token."""
    slots = slots_of(batch)
    output = model.run(batch["token_ids"], slots)
    return align(output.hidden, slots, model.grid.offset), output.routing
