"""The cross-entropy of a batch's scored tokens.

Causal and block-diffusion training share it. They differ only in the batch, and in which output predicts a token.
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.data.batches.batch import FIELDS, Batch, check_batch, slots_of, weights_of
from blockzoo.errors import BlockzooError
from blockzoo.layers.moe import Routing
from blockzoo.models.base import Model
from blockzoo.ops.cross_entropy import Scores, align


def loss(model: Model, batch: Batch) -> tuple[Array, Array]:
    """The sum of weight times cross-entropy, and the sum of weights.

    Add each up over all microbatches before dividing. The weight is 0 for a batch with nothing to score.
    """
    check_arguments("loss", model, batch)
    return token_scores(model, batch)[0].total, jnp.sum(weights_of(batch))


def check_arguments(function: str, model: Model, batch: Batch) -> None:
    """Checks the model and the batch that a user passed to the public `function`."""
    if not isinstance(model, Model):
        raise BlockzooError(f"{function} takes the model that blockzoo.load returned, and then a batch.")
    if isinstance(batch, Mapping):
        _check_types(batch)
    check_batch(batch, model.diffusion, model.config.vocab_size)


def _check_types(batch: Batch) -> None:
    for name in filter(batch.__contains__, FIELDS):
        field = batch[name]
        kinds = [jnp.integer] if name.endswith("_ids") else [jnp.bool, jnp.integer, jnp.floating]
        is_array = isinstance(field, np.ndarray | Array)
        if field is not None and not (is_array and any(jnp.issubdtype(field.dtype, kind) for kind in kinds)):
            raise BlockzooError(
                f"{name} must be a NumPy or JAX array of {np.dtype(FIELDS[name])}. Build batches with blockzoo.batches."
            )


def token_scores(model: Model, batch: Batch) -> tuple[Scores, dict[int, Routing]]:
    aligned, routing = aligned_outputs(model, batch)
    return model.score(aligned, batch["target_ids"], weights_of(batch)), routing


def aligned_outputs(model: Model, batch: Batch) -> tuple[Array, dict[int, Routing]]:
    """For each slot, the hidden state that predicts its token."""
    slots = slots_of(batch)
    output = model.run(batch["token_ids"], slots)
    return align(output.hidden, slots, model.grid.offset), output.routing
