"""One optimizer step, as a compiled program, and the `Trainer` that holds its state."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blockzoo.data.batch import Batch
from blockzoo.layers.moe import RouterState
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Objective
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import ExecutionOptions, OptimizerOptions
from blockzoo.sharding.mesh import ROWS, SLOTS, device_count, mesh_of, use_mesh
from blockzoo.training.balancing import rebalance_routers
from blockzoo.training.device_batch import BatchPlacer
from blockzoo.training.gradients import batch_gradient
from blockzoo.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    params: nnx.State
    biases: nnx.State  # the routers' state
    optimizer: Any


class StepResult(NamedTuple):
    loss: Any
    grad_norm: Any  # before clipping
    metrics: dict[str, Any]  # the objective's own


@dataclass(frozen=True, kw_only=True)
class _Update:
    """The step as a pure function. Equal ones share their traced and compiled program."""

    graph: nnx.GraphDef = field(hash=False)  # a plug-in's config may hold a list, which has no hash
    objective: Objective
    labels: tuple[str, ...]  # the optimizer of each trained array
    shardings: tuple[NamedSharding, ...]  # of each trained array, on a mesh
    micro_batch_size: int
    offloads: bool
    max_grad_norm: float
    weight_decay: float
    balance_loss_weight: float
    router_bias_rate: float

    def optimizer(self, params: nnx.State, rate: Array | float = 0.0, grad_norm: Array | float = 1.0) -> Any:
        labels = jax.tree.unflatten(jax.tree.structure(params), self.labels)
        return make_optimizer(labels, rate, grad_norm, self.max_grad_norm, self.weight_decay)

    def apply(self, state: TrainState, frozen: nnx.State, batch: Batch, rate: Array) -> tuple[TrainState, StepResult]:
        def model_of(params: nnx.State) -> LanguageModel:
            if self.shardings:  # this holds for gradients too, so that each device keeps only its part of them
                shardings = jax.tree.unflatten(jax.tree.structure(params), self.shardings)
                params = jax.lax.with_sharding_constraint(params, shardings)
            return nnx.merge(self.graph, params, state.biases, frozen, copy=True)

        gradient = batch_gradient(
            self.objective, model_of, state.params, batch, self.micro_batch_size, self.balance_loss_weight
        )
        grad_norm = optax.tree.norm(gradient.of_params)
        if self.offloads:
            state = state._replace(optimizer=jax.device_put(state.optimizer, jax.memory.Space.Device))

        def updated(state: TrainState) -> TrainState:
            optimizer = self.optimizer(state.params, rate, grad_norm)
            updates, optimizer_state = optimizer.update(gradient.of_params, state.optimizer, state.params)
            rebalance_routers(model := model_of(state.params), gradient.loads, self.router_bias_rate)
            return TrainState(
                optax.apply_updates(state.params, updates), nnx.state(model, RouterState), optimizer_state
            )

        # With nothing to score, weight decay and momentum would still move the weights.
        new_state = jax.lax.cond(self.objective.weight(batch) > 0, updated, lambda same: same, state)
        return new_state, StepResult(gradient.loss, grad_norm, gradient.metrics)


class StepProgram:
    """The step for one model and one shape of batch. It needs only the shapes and shardings of the model's tensors."""

    def __init__(
        self, model: LanguageModel, objective: Objective, options: Keywords, mesh: Mesh | None, shape: tuple[int, int]
    ) -> None:
        execution, optimizer = options[ExecutionOptions], options[OptimizerOptions]
        self._mesh, self._backend, self.offloads = mesh, model.backend, execution.offload_optimizer
        self.placer = BatchPlacer(mesh, *shape, tile=model.backend.attention_tile)
        self.micro_batch_size = self._micro_batch_size(execution.micro_batch_size)
        self.graph, self.filters = nnx.graphdef(model), (objective.trained_variables(options), RouterState, ...)
        self._replicated = NamedSharding(mesh, PartitionSpec()) if mesh else jax.device_put(0).sharding

        params, biases, self._frozen = jax.tree.map(self._described, nnx.state(model, *self.filters))
        self._update = _Update(
            graph=nnx.graphdef(model.without_origin()),
            objective=objective,
            labels=tuple(objective.optimizer_for(variable) for _, variable in nnx.to_flat_state(params)),
            shardings=tuple(x.sharding for x in jax.tree.leaves(params)) if mesh else (),
            micro_batch_size=self.micro_batch_size,
            offloads=self.offloads,
            max_grad_norm=optimizer.max_grad_norm,
            weight_decay=optimizer.weight_decay,
            balance_loss_weight=optimizer.balance_loss_weight or 0,
            router_bias_rate=optimizer.router_bias_rate or 0,
        )
        self.shapes = TrainState(params, biases, self._optimizer_shapes(params))

    def lower(self) -> jax.stages.Lowered:
        shardings = jax.tree.map(lambda x: x.sharding, self.shapes), self._replicated
        step = jax.jit(_Update.apply, static_argnums=0, donate_argnums=1, out_shardings=shardings)
        with use_mesh(self._mesh):
            return step.lower(self._update, self.shapes, self._frozen, self.placer.abstract, np.float32(0))

    def compile(self) -> jax.stages.Compiled:
        return self._backend.compile_training(self.lower())

    def _described(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if self._mesh else self._replicated)

    def _optimizer_shapes(self, params: nnx.State) -> Any:
        """A moment is split as its weight is, and lies on the host if it is offloaded."""
        weights = _by_name(params)

        def placed(path: tuple, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = self._replicated
            if moment := re.fullmatch(r"adam\.[mn]u\.(.*)", _name(path)):
                sharding = weights[moment[1]].sharding
                sharding = sharding.with_memory_kind("pinned_host") if self.offloads else sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, jax.eval_shape(self._update.optimizer(params).init, params))

    def _micro_batch_size(self, asked: int | None) -> int:
        """Whole rows for each device. By default, the largest even split of the batch within the backend's budget."""
        groups = device_count(ROWS, self._mesh)
        rows, slots = self.placer.shape[0] // groups, self.placer.shape[1] // device_count(SLOTS, self._mesh)
        if asked:
            return groups * min(math.ceil(asked / groups), rows)
        most = max(self._backend.micro_batch_slots // slots, 1)
        return groups * max(count for count in range(1, most + 1) if rows % count == 0)


class Trainer:
    """Owns the weights and the optimizer's state. It takes over the memory of the model that it is given."""

    def __init__(self, model: LanguageModel, objective: Objective, options: Keywords, shape: tuple[int, int]) -> None:
        program = StepProgram(model, objective, options, mesh_of(model), shape)
        self._program, self.placer = program, program.placer
        self._graph, self._shapes = program.graph, program.shapes
        params, biases, self._frozen = nnx.state(model, *program.filters)
        self._state = TrainState(params, biases, jax.tree.map(_zeros, program.shapes.optimizer))

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """It is compiled on first use, which an export never makes."""
        return self._program.compile()

    def step(self, batch: Batch, rate: float) -> StepResult:
        """The result is in Python floats."""
        self._state, result = self.compiled(self._state, self._frozen, self.placer.put(batch), np.float32(rate))
        return jax.tree.map(float, result)

    def model(self) -> LanguageModel:
        """The model as it stands. It is valid until the next step."""
        return nnx.merge(self._graph, self._state.params, self._state.biases, self._frozen)

    def arrays(self) -> dict[str, Any]:
        """The state, by the names that checkpoints hold."""
        return _by_name(self._state)

    def restore(self, read: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """`read` gets the shapes and shardings of `arrays`, and gives their values. What else it gives is returned."""
        jax.tree.map(lambda array: array.delete(), self._state)  # so that two states are never held at once
        arrays = read(shapes := _by_name(self._shapes))

        def restored(path: tuple, _: Any) -> Array:
            # The optimizers share one stored count of steps. Each needs its own copy, since a step donates it.
            return jnp.copy(arrays[name]) if (name := _name(path)) == "adam.count" else arrays[name]

        self._state = jax.tree.map_with_path(restored, self._shapes)
        return {name: value for name, value in arrays.items() if name not in shapes}


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    part = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.zeros(part, like.dtype))


def _by_name(state: TrainState | nnx.State) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _name(path: tuple) -> str:
    """An array's name in a checkpoint. Optax's nesting is left out, so that the names outlast a change of it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
    return re.sub(r"^.*\.inner_state\.", "adam.", name)
