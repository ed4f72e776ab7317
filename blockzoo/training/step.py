"""One optimizer step: the gradient of the batch, clipping and AdamW, or Muon for a draft head's adapters."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blockzoo.adapters.lora import Adapter
from blockzoo.data.batch import Batch, weights_of
from blockzoo.layers.moe import RouterBias
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import compiled, on_cpu
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import ExecutionOptions, OptimizerOptions, RunOptions
from blockzoo.sharding.mesh import ROWS, SLOTS, device_count, mesh_of, use_mesh
from blockzoo.training.balancing import nudge_biases
from blockzoo.training.device_batch import BatchPlacer
from blockzoo.training.gradients import batch_gradient
from blockzoo.training.optimizer import orthogonalised

_BETAS = (0.9, 0.95)


class TrainState(NamedTuple):
    params: nnx.State
    biases: nnx.State
    adam: optax.ScaleByAdamState


class StepProgram:
    """The step as a program. It needs only the shapes and places of the model's tensors."""

    def __init__(self, model: LanguageModel, options: Keywords, mesh: Mesh | None, shape: tuple[int, int]) -> None:
        execution = options[ExecutionOptions]
        self._options, self._mesh, self.offloads = options[OptimizerOptions], mesh, execution.offload_optimizer
        self.placer = BatchPlacer(mesh, *shape)
        self.micro_batch_size = _micro_batch_size(execution.micro_batch_size, self.placer.shape, mesh)
        self.graph, self.trained = nnx.graphdef(model), Adapter if options[RunOptions].lora_rank else nnx.Param
        self._trains_a_head = options.trains_a_head

        whole = NamedSharding(mesh, PartitionSpec()) if mesh else jax.device_put(0).sharding

        def described(x: Any, memory: str | None = None) -> jax.ShapeDtypeStruct:
            sharding = x.sharding if mesh else whole
            return jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=sharding.with_memory_kind(memory) if memory else sharding
            )

        params, biases, self._frozen = jax.tree.map(described, nnx.state(model, self.trained, RouterBias, ...))
        moment = jax.tree.map(lambda x: described(x, "pinned_host" if self.offloads else None), params)
        count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=whole)
        self.shapes = TrainState(params, biases, optax.ScaleByAdamState(count, moment, moment))
        self.shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self._whole = whole

    def lower(self) -> jax.stages.Lowered:
        update = jax.jit(self._update, donate_argnums=0, out_shardings=(self.shardings, self._whole, self._whole))
        with use_mesh(self._mesh):
            return update.lower(self.shapes, self._frozen, self.placer.abstract, np.float32(0))

    def compile(self) -> jax.stages.Compiled:
        return compiled(self.lower(), is_decoding=False)

    def _update(
        self, state: TrainState, frozen: nnx.State, batch: Batch, rate: Array
    ) -> tuple[TrainState, Array, Array]:
        options = self._options

        def model_of(params: nnx.State) -> LanguageModel:
            if self._mesh:  # this holds for gradients too, so that each device keeps only its part of them
                params = jax.lax.with_sharding_constraint(params, self.shardings.params)
            return nnx.merge(self.graph, params, state.biases, frozen, copy=True)

        gradient = batch_gradient(
            model_of, state.params, batch, self.micro_batch_size, options.balance_loss_weight or 0
        )
        norm = optax.tree.norm(gradient.of_params)
        adam = jax.device_put(state.adam, jax.memory.Space.Device) if self.offloads else state.adam

        def advance_moments(adam: optax.ScaleByAdamState) -> optax.ScaleByAdamState:
            clipped = optax.tree.scale(jnp.minimum(1, options.max_grad_norm / norm), gradient.of_params)
            return optax.scale_by_adam(*_BETAS).update(clipped, adam)[1]

        def descend(params: nnx.State, biases: nnx.State) -> tuple[nnx.State, nnx.State]:
            nudge_biases(nudged := model_of(params), gradient.loads, options.router_bias_rate or 0)
            mu, nu = (optax.tree.bias_correction(x, beta, adam.count) for x, beta in zip(adam[1:], _BETAS, strict=True))
            return jax.tree.map(move, params, self._directions(mu, nu)), nnx.state(nudged, RouterBias)

        def move(param: Array, direction: Array) -> Array:
            decay = options.weight_decay * param if param.ndim > 1 else 0
            return param - rate * (direction + decay)

        # With nothing to score, decay and momentum would still move the weights. The two halves of the update are kept
        # apart, since fused they read the old moments while the new ones are written, which costs a copy of them.
        has_weight = weights_of(batch).sum() > 0
        adam = jax.lax.cond(has_weight, advance_moments, lambda same: same, adam)
        params, biases = jax.lax.cond(has_weight, descend, lambda *same: same, state.params, state.biases)
        return TrainState(params, biases, adam), gradient.loss, norm

    def _directions(self, mu: nnx.State, nu: nnx.State) -> nnx.State:
        muon = orthogonalised({k: x for k, x in _by_name(mu).items() if self._trains_a_head and ".adapter." in k})
        return jax.tree.map_with_path(lambda path, mu, nu: muon.get(_name(path), mu / (jnp.sqrt(nu) + 1e-8)), mu, nu)


class Trainer:
    """Owns the weights and the optimizer's state. It takes over the memory of the model that it is given."""

    def __init__(self, model: LanguageModel, options: Keywords, shape: tuple[int, int]) -> None:
        step = StepProgram(model, options, mesh_of(model), shape)
        self.compiled, self.placer = step.compile(), step.placer
        self._graph, self._shapes = step.graph, step.shapes
        params, biases, self._frozen = nnx.state(model, step.trained, RouterBias, ...)
        self._state = TrainState(params, biases, jax.tree.map(_zeros, step.shapes.adam))

    def step(self, batch: Batch, rate: float) -> tuple[float, float]:
        """The loss, and the gradient's norm before clipping."""
        self._state, loss, norm = self.compiled(self._state, self._frozen, self.placer.put(batch), np.float32(rate))
        return float(loss), float(norm)

    def model(self) -> LanguageModel:
        """The model as it stands. It is valid until the next step."""
        return nnx.merge(self._graph, self._state.params, self._state.biases, self._frozen)

    def arrays(self) -> dict[str, Any]:
        """The state by name. Checkpoints hold these names, so they must not change."""
        return _by_name(self._state)

    def restore(self, read: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """`read` gets the shapes and places of `arrays`, and returns their values."""
        jax.tree.map(lambda array: array.delete(), self._state)  # so that two states are never held at once
        arrays = read(_by_name(self._shapes))
        self._state = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self._shapes)


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    part = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.zeros(part, like.dtype))


def _by_name(state: TrainState | nnx.State) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _micro_batch_size(asked: int | None, shape: tuple[int, int], mesh: Mesh | None) -> int:
    """Whole rows for each device. By default, the largest even split of the batch within a budget of slots."""
    groups = device_count(ROWS, mesh)
    rows, slots = shape[0] // groups, shape[1] // device_count(SLOTS, mesh)
    if asked:
        return groups * min(math.ceil(asked / groups), rows)
    budget = 1024 if on_cpu() else 8192
    return groups * max(count for count in range(1, max(budget // slots, 1) + 1) if rows % count == 0)
