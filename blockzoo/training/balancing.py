"""The two ways to keep experts evenly used. Both count the real slots of the whole batch: all but padding."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.moe import RouterBias, Routing
from blockzoo.models.language_model import LanguageModel


def pooled_load(routing: dict[int, Routing]) -> Array:
    return jnp.sum(jnp.array([routed.load for routed in routing.values()]), axis=0)


def balance_loss(routing: dict[int, Routing], real_slots: Array, load: Array | None = None) -> Array:
    """Qwen's: the count of experts, times the sum over them of mean load times mean score, with all layers pooled.

    Given the whole batch's `real_slots` and `load`, this is one microbatch's share of it.
    """
    decisions = len(routing) * jnp.maximum(real_slots, 1)
    load = pooled_load(routing) if load is None else load
    score = sum(routed.score for routed in routing.values())
    return len(load) * jnp.sum(load / decisions * score / decisions)


def nudge_biases(model: LanguageModel, loads: dict[int, Array], rate: float) -> None:
    """DeepSeek's: an expert's bias rises by `rate` if it was chosen less often than the mean, and falls if more."""
    for layer, load in loads.items():
        for _, bias in nnx.to_flat_state(nnx.state(model.model.layers[layer], RouterBias)):
            bias[...] += rate * jnp.sign(load.sum() / len(load) - load)
