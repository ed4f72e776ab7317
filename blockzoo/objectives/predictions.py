"""`loss`, `logits` and `token_logprobs`: what a model predicts for the targets of a batch, under packing and canvases.

Causal and block-diffusion training share them. They differ only in the batch, and in which output predicts a token.
The helpers keep the vocabulary as the first axis, over which a CPU reduces twice as fast as over the last.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.data.batches.batch import FIELDS, TEMPERATURE, Batch, check_batch, slots_of, weights_of
from blockzoo.errors import BlockzooError
from blockzoo.layers.moe import Routing
from blockzoo.models.base import Model
from blockzoo.ops.cross_entropy import Scores, align
from blockzoo.ops.scored_slots import at_scored_slots

NEVER = -1e30  # the logit of a token that cannot be written; with minus infinity, 0 times its log would be NaN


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


def logits(model: Model, batch: Batch) -> Array:
    """[rows, slots, vocab]: at each slot, the logits that predict its `target_ids`.

    For a replayed batch, they are the sampler's: at its temperature, and without the mask token.
    """
    check_arguments("logits", model, batch)
    by_token = model.logits_by_token(aligned_outputs(model, batch)[0])
    return jnp.moveaxis(as_sampled(model, by_token, batch.get(TEMPERATURE)), 0, -1)


def token_logprobs(model: Model, batch: Batch) -> Array:
    """[rows, slots]: the log-probability of each scored slot's target under `logits`, and 0 at the other slots.

    It has a gradient, and holds the logits of only a few slots at a time.
    """
    check_arguments("token_logprobs", model, batch)
    return target_logprobs(model, aligned_outputs(model, batch)[0], batch, weights_of(batch) != 0)


def target_logprobs(model: Model, aligned: Array, batch: Batch, is_scored: Array) -> Array:
    """The log-probabilities of the scored targets, from hidden states at the slots whose tokens they predict."""

    def of_chunk(hidden: Array, targets: Array, temperature: Array | None = None) -> Array:
        return picked(
            jax.nn.log_softmax(as_sampled(model, model.logits_by_token(hidden), temperature), axis=0), targets
        )

    inputs = (jnp.asarray(batch[name]) for name in ("target_ids", TEMPERATURE) if name in batch)
    return at_scored_slots(of_chunk, is_scored, aligned, *inputs, chunk=model.backend.loss_chunk)


def without_mask_token(model: Model, logits: Array) -> Array:
    return jnp.where(_token_ids(logits) == model.diffusion.mask_token_id, NEVER, logits) if model.diffusion else logits


def picked(values: Array, targets: Array) -> Array:
    """[rows, slots]: each target's value. Unlike a gather, a sum suits a vocabulary that a mesh splits."""
    return jnp.sum(values, axis=0, where=_token_ids(values) == targets)


def as_sampled(model: Model, logits: Array, temperature: Array | None) -> Array:
    """The logits that a replayed batch's sampler drew from. Any other batch has no temperature, and keeps its own."""
    if temperature is None:
        return logits
    return without_mask_token(model, logits / jnp.where(temperature > 0, temperature, 1))  # padding has 0


def _token_ids(values: Array) -> Array:
    return jnp.arange(len(values))[:, None, None]
