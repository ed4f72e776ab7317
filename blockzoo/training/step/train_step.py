"""One optimizer step as a pure function, the state that it changes, and that state's names in a checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from blockzoo.data.batches.batch import Batch
from blockzoo.layers.moe import RouterState
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Objective
from blockzoo.training.step.balancing import rebalance_routers
from blockzoo.training.step.gradients import batch_gradient
from blockzoo.training.step.optimizer import make_optimizer

T = TypeVar("T")

_COUNT = "adam.count"
_OFFLOADED_PARTS = 16


class TrainState(NamedTuple):
    params: nnx.State
    biases: nnx.State  # the routers' state
    optimizer: Any


class StepResult(NamedTuple):
    loss: Any
    grad_norm: Any  # before clipping
    metrics: dict[str, Any]  # the objective's own


@dataclass(frozen=True, kw_only=True)
class TrainStep:
    """The static settings of a step. Equal `TrainStep`s share their traced and compiled program."""

    graph: nnx.GraphDef = field(hash=False)  # a plug-in's config may hold a list, which has no hash
    reference_graph: nnx.GraphDef | None = field(hash=False)
    objective: Objective
    rules: tuple[tuple[str, str, bool], ...]  # each trained array's name, its optimizer, and whether it decays
    shardings: tuple[NamedSharding, ...]  # of each trained array, on a mesh
    micro_batch_size: int
    offloads: bool
    max_grad_norm: float
    weight_decay: float
    balance_loss_weight: float
    router_bias_rate: float

    def optimizer(self, params: Any, rate: Array | float = 0.0, grad_norm: Array | float = 1.0) -> Any:
        """The optimizer for all trained arrays, or for a dict of some by their names."""
        labels, decays = (from_names(params, {rule[0]: rule[column] for rule in self.rules}) for column in (1, 2))
        return make_optimizer(labels, decays, rate, grad_norm, self.max_grad_norm, self.weight_decay)

    def apply(
        self, state: TrainState, frozen: nnx.State, reference: nnx.State | None, batch: Batch, rate: Array
    ) -> tuple[TrainState, StepResult]:
        def model_of(params: nnx.State) -> LanguageModel:
            if self.shardings:  # this holds for gradients too, so that each device keeps only its part of them
                shardings = jax.tree.unflatten(jax.tree.structure(params), self.shardings)
                params = jax.lax.with_sharding_constraint(params, shardings)
            return nnx.merge(self.graph, params, state.biases, frozen, copy=True)

        objective = self.objective
        if self.reference_graph:
            objective = objective.with_reference(nnx.merge(self.reference_graph, reference))
        gradient = batch_gradient(
            objective, model_of, state.params, batch, self.micro_batch_size, self.balance_loss_weight
        )
        grad_norm = optax.tree.norm(gradient.of_params)
        rebalance_routers(model := model_of(state.params), gradient.loads, self.router_bias_rate)
        # With nothing to score, weight decay and momentum would still move the weights.
        has_loss = gradient.weight > 0
        biases = _where(has_loss, nnx.state(model, RouterState), state.biases)
        old = state.params, state.optimizer
        if self.offloads:
            params, moments = self._descend_in_parts(rate, grad_norm, gradient.of_params, *old, has_loss)
        else:
            params, moments = _where(has_loss, self._descend(rate, grad_norm, gradient.of_params, *old), old)
        return TrainState(params, biases, moments), StepResult(gradient.loss, grad_norm, gradient.metrics)

    def _descend(self, rate: Array, grad_norm: Array, gradients: Any, params: Any, moments: Any) -> tuple[Any, Any]:
        updates, moments = self.optimizer(params, rate, grad_norm).update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    def _descend_in_parts(
        self, rate: Array, grad_norm: Array, gradients: nnx.State, params: nnx.State, moments: Any, has_loss: Array
    ) -> tuple[nnx.State, Any]:
        """Applies the update with offloaded moments. Only one part of them is on the device at a time."""
        old_params, old_moments, by_weight = by_name(params), by_name(moments), by_name(gradients)
        new_params, new_moments, sent = (dict[str, Any]() for _ in range(3))
        for names in offloaded_parts(old_params):
            own = {name: old_params[name] for name in names}
            on_host = from_names(jax.eval_shape(self.optimizer(own).init, own), old_moments)
            sent, on_host = jax.lax.optimization_barrier((sent, on_host))
            new_moments |= sent
            old = own, jax.device_put(on_host, jax.memory.Space.Device)
            new = self._descend(rate, grad_norm, {name: by_weight[name] for name in names}, *old)
            own, on_device = _where(has_loss, new, old)
            new_params |= own
            sent = {
                name: x if name == _COUNT else jax.device_put(x, jax.memory.Space.Host)
                for name, x in by_name(on_device).items()
            }
        return from_names(params, new_params), from_names(moments, new_moments | sent)


def offloaded_parts(params: dict[str, Any]) -> list[list[str]]:
    """Groups the weights' names into parts that each hold a small share of the values, or a single large weight."""
    parts = list[list[str]]()
    room = 0
    max_size = sum(x.size for x in params.values()) // _OFFLOADED_PARTS
    for name, weight in params.items():
        if weight.size > room:
            parts.append([])
            room = max_size
        parts[-1].append(name)
        room -= weight.size
    return parts


def by_name(tree: Any) -> dict[str, Any]:
    return {stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(like: T, arrays: Mapping[str, Any]) -> T:
    def leaf(path: tuple, _: Any) -> Any:
        # The optimizers share one stored count of steps. Each needs its own copy, since a step donates it.
        return jnp.copy(arrays[name]) if (name := stored_name(path)) == _COUNT else arrays[name]

    return jax.tree.map_with_path(leaf, like)


def stored_name(path: tuple) -> str:
    """An array's name in a checkpoint. Optax's nesting is left out, so that the names outlast a change of it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
    return re.sub(r"^.*\.inner_state\.", "adam.", name)


def _where(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(partial(jnp.where, condition), new, old)
