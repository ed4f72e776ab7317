"""Keep experts evenly used: by an auxiliary loss, or by the routers' own state. Both count all slots but padding."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.moe import Router, RouterState, Routing
from blockzoo.models.language_model import LanguageModel


def pooled_load(routing: dict[int, Routing]) -> Array:
    return jnp.sum(jnp.array([routed.load for routed in routing.values()]), axis=0)


def balance_loss(routing: dict[int, Routing], real_slots: Array, load: Array | None = None) -> Array:
    """The count of experts, times the sum over them of mean load times mean score, with all layers pooled.

    Given the whole batch's `real_slots` and `load`, this is one microbatch's share of it.
    """
    decisions = len(routing) * jnp.maximum(real_slots, 1)
    load = pooled_load(routing) if load is None else load
    score = sum(routed.score for routed in routing.values())
    return len(load) * jnp.sum(load / decisions * score / decisions)


def rebalance_routers(model: LanguageModel, loads: dict[int, Array], rate: float) -> None:
    """Let each layer's router update its own state, from how often the step chose each expert."""
    scan_group = model.model.scan_group
    for index, load in loads.items():
        graph, state = nnx.split(layer := model.model.layers[index])
        rebalanced = partial(_rebalanced, graph, rate)
        if scan_group and index in scan_group.leaders:
            nnx.update(layer, jax.vmap(rebalanced)(state, jnp.stack([loads[i] for i in scan_group.members(index)])))
        else:
            nnx.update(layer, rebalanced(state, load))


def _rebalanced(graph: nnx.GraphDef, rate: float, state: nnx.State, load: Array) -> nnx.State:
    for _, module in nnx.iter_modules(layer := nnx.merge(graph, state, copy=True)):
        if isinstance(module, Router):
            module.rebalance(load, rate)
    return nnx.state(layer, RouterState)
