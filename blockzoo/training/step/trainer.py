"""The training step as a compiled program, and the `Trainer` that holds its state."""

import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blockzoo.data.batches.batch import Batch
from blockzoo.layers.moe import RouterState
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Objective
from blockzoo.ops.matmul import precision_for
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import ExecutionOptions, OptimizerOptions
from blockzoo.sharding.mesh import ROWS, SLOTS, device_count, mesh_of, use_mesh
from blockzoo.training.step.device_batch import BatchPlacer
from blockzoo.training.step.stacking import stack_arrays, stack_layers, unstack_arrays
from blockzoo.training.step.train_step import StepResult, TrainState, TrainStep, by_name, from_names, stored_name


class Shapes(NamedTuple):
    state: TrainState
    frozen: nnx.State


class StepProgram:
    """The step for one model and one shape of batch. It needs only the shapes and shardings of the model's tensors."""

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        options: Keywords,
        mesh: Mesh | None,
        shape: tuple[int, int],
        reference: LanguageModel | None = None,
    ) -> None:
        execution = options[ExecutionOptions]
        optimizer = options[OptimizerOptions]
        self._mesh = mesh
        self._backend = model.backend
        self.offloads = execution.offload_optimizer
        self.placer = BatchPlacer(mesh, *shape, model.backend.attention_tile, objective.extra_fields)
        self.micro_batch_size = self._micro_batch_size(execution.micro_batch_size)
        self.graph = nnx.graphdef(model)
        self.filters = (objective.trained_variables(options), RouterState, ...)
        self._replicated = NamedSharding(mesh, PartitionSpec()) if mesh else jax.device_put(0).sharding

        model = nnx.merge(nnx.graphdef(model.without_origin()), jax.tree.map(self._described, nnx.state(model)))
        weights = by_name(nnx.state(model))
        self._reference_shapes = reference and jax.tree.map(self._described, nnx.state(reference))

        def described() -> tuple[TrainStep, Shapes]:
            params, biases, frozen = nnx.state(model, *self.filters)
            variables = (variable for _, variable in nnx.to_flat_state(params))
            train_step = TrainStep(
                graph=nnx.graphdef(model),
                reference_graph=nnx.graphdef(reference.without_origin()) if reference else None,
                objective=objective,
                rules=tuple(
                    (name, objective.optimizer_for(variable), weights[name].ndim > 1 and not name.endswith("bias"))
                    for name, variable in zip(by_name(params), variables, strict=True)
                ),
                shardings=tuple(x.sharding for x in jax.tree.leaves(params)) if mesh else (),
                micro_batch_size=self.micro_batch_size,
                offloads=self.offloads,
                max_grad_norm=optimizer.max_grad_norm,
                weight_decay=optimizer.weight_decay,
                balance_loss_weight=optimizer.balance_loss_weight or 0,
                router_bias_rate=optimizer.router_bias_rate or 0,
            )
            shapes = Shapes(TrainState(params, biases, self._optimizer_shapes(train_step, params)), frozen)
            return train_step, jax.tree.map(lambda x: x, shapes)  # a copy, which stacking leaves alone

        self._train_step, self.shapes = described()
        # A stacked moment would be too large a part to offload.
        self.scan_group = stack_layers(model) if self._backend.scans_layers and not self.offloads else None
        self._train_step, self.step_shapes = described() if self.scan_group else (self._train_step, self.shapes)

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        shardings = jax.tree.map(lambda x: x.sharding, self.step_shapes.state), self._replicated
        step = jax.jit(TrainStep.apply, static_argnums=0, donate_argnums=1, out_shardings=shardings)
        with use_mesh(self._mesh), precision_for(self._backend.compute_dtype):  # for hand-written gradients too
            arguments = *self.step_shapes, self._reference_shapes, self.placer.abstract, np.float32(0)
            traced = step.trace(self._train_step, *arguments)
            return traced.lower(lowering_platforms=(platform,) if platform else None)

    def compile(self) -> jax.stages.Compiled:
        return self._backend.compile_training(self.lower())

    def _described(self, x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if self._mesh else self._replicated)

    def _optimizer_shapes(self, train_step: TrainStep, params: nnx.State) -> Any:
        """The optimizer state's shapes. A moment is sharded like its weight, and lies on the host if offloaded."""
        weights = by_name(params)

        def placed(path: tuple, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = self._replicated
            if moment := re.fullmatch(r"adam\.[mn]u\.(.*)", stored_name(path)):
                sharding = weights[moment[1]].sharding
                sharding = sharding.with_memory_kind("pinned_host") if self.offloads else sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, jax.eval_shape(train_step.optimizer(params).init, params))

    def _micro_batch_size(self, asked: int | None) -> int:
        """The rows of a microbatch, whole for each device. By default, the largest even split within budget."""
        groups = device_count(ROWS, self._mesh)
        rows, slots = self.placer.shape[0] // groups, self.placer.shape[1] // device_count(SLOTS, self._mesh)
        if asked:
            return groups * min(math.ceil(asked / groups), rows)
        max_rows = max(self._backend.micro_batch_slots // slots, 1)
        return groups * max(count for count in range(1, max_rows + 1) if rows % count == 0)


class Trainer:
    """Owns the weights and the optimizer's state. It takes over the memory of the model that it is given."""

    def __init__(
        self,
        model: LanguageModel,
        objective: Objective,
        options: Keywords,
        shape: tuple[int, int],
        reference: LanguageModel | None = None,
    ) -> None:
        program = StepProgram(model, objective, options, mesh_of(model), shape, reference)
        self._reference = reference and nnx.state(reference)
        self._program = program
        self.placer = program.placer
        params, biases, self._frozen = nnx.state(model, *program.filters)
        self._state = TrainState(params, biases, jax.tree.map(_zeros, program.shapes.state.optimizer))
        self._is_stacked = False

    @cached_property
    def compiled(self) -> jax.stages.Compiled:
        """The step's program. It is compiled on first use, so an export never compiles it."""
        return self._program.compile()

    def step(self, batch: Batch, rate: float) -> StepResult:
        """Start a step. The result is on the device, and reading it waits for the step's end."""
        self._arrange(stacked=True)
        self._state, result = self.compiled(
            self._state, self._frozen, self._reference, self.placer.put(batch), np.float32(rate)
        )
        return result

    def model(self) -> LanguageModel:
        """The model as it stands. It is valid until the next step."""
        self._arrange(stacked=False)
        return nnx.merge(self._program.graph, self._state.params, self._state.biases, self._frozen)

    def arrays(self) -> dict[str, Any]:
        """The state, by the names that checkpoints hold."""
        self._arrange(stacked=False)
        return by_name(self._state)

    def restore(self, read: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        """Replaces the state by what `read` gives for the shapes of `arrays`. Returns any further values it gives."""
        self._arrange(stacked=False)
        jax.tree.map(lambda array: array.delete(), self._state)  # so that two states are never held at once
        arrays = read(shapes := by_name(self._program.shapes.state))
        self._state = from_names(self._program.shapes.state, arrays)
        return {name: value for name, value in arrays.items() if name not in shapes}

    def _arrange(self, *, stacked: bool) -> None:
        program = self._program
        if program.scan_group is None or stacked == self._is_stacked:
            return
        shapes = program.step_shapes if stacked else program.shapes
        arrays = by_name(self._state) | by_name(self._frozen)
        del self._state, self._frozen  # so that each array is freed once it is copied
        rearrange = stack_arrays if stacked else unstack_arrays
        rearrange(arrays, by_name(shapes.state) | by_name(shapes.frozen), program.scan_group)
        self._state, self._frozen = from_names(shapes.state, arrays), from_names(shapes.frozen, arrays)
        self._is_stacked = stacked


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    if like.sharding.memory_kind != "pinned_host":
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    part = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(like.shape, like.sharding, lambda _: np.zeros(part, like.dtype))
