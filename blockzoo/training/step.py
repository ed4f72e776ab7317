"""One optimizer step: the gradient of the batch, clipping and AdamW."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from blockzoo.data.batch import FIELDS, Batch
from blockzoo.models.decoder import LanguageModel
from blockzoo.models.lora import Adapter
from blockzoo.models.moe import RouterBias
from blockzoo.options import ExecutionOptions, Keywords, OptimizerOptions, RunOptions
from blockzoo.training.balancing import nudge_biases
from blockzoo.training.gradients import batch_gradient
from blockzoo.training.objective import weights_of

_FINAL_RATE = 0.1  # of the peak
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.95)


class TrainState(NamedTuple):
    params: nnx.State
    biases: nnx.State
    adam: optax.OptState


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The rate of step 1, 2 and so on."""
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)
    return peak * (_FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)


class Stepper:
    """Owns the weights and the optimizer's state. It takes over the memory of the model that it is given."""

    def __init__(self, model: LanguageModel, options: Keywords, shape: tuple[int, int]) -> None:
        self._options = options[OptimizerOptions]
        self.micro_batch_size = min(
            options[ExecutionOptions].micro_batch_size or _default_micro_batch(*shape), shape[0]
        )
        trained = Adapter if options[RunOptions].lora_rank else nnx.Param
        self._graph = nnx.graphdef(model)
        params, biases, self._frozen = nnx.state(model, trained, RouterBias, ...)
        self._state = TrainState(params, biases, _ADAM.init(params))
        batch = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in FIELDS.items()}
        self.lowered = jax.jit(self._update, donate_argnums=0).lower(self._state, self._frozen, batch, np.float32(0))
        self.compiled = self.lowered.compile()

    def step(self, batch: Batch, rate: float) -> tuple[float, float]:
        """The loss, and the gradient's norm before clipping."""
        self._state, loss, norm = self.compiled(self._state, self._frozen, batch, np.float32(rate))
        return float(loss), float(norm)

    def model(self) -> LanguageModel:
        """The model as it stands. It is valid until the next step."""
        return nnx.merge(self._graph, self._state.params, self._state.biases, self._frozen)

    def arrays(self) -> dict[str, Array]:
        """The state by name. Checkpoints hold these names, so they must not change."""
        return {_name(path): array for path, array in jax.tree.leaves_with_path(self._state)}

    def restore(self, arrays: dict[str, Array]) -> None:
        self._state = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self._state)

    def _update(
        self, state: TrainState, frozen: nnx.State, batch: Batch, rate: Array
    ) -> tuple[TrainState, Array, Array]:
        options = self._options

        def model_of(params: nnx.State) -> LanguageModel:
            return nnx.merge(self._graph, params, state.biases, frozen, copy=True)

        def descend(param: Array, direction: Array) -> Array:
            return param - rate * (direction + options.weight_decay * param if param.ndim > 1 else direction)

        gradient = batch_gradient(
            model_of, state.params, batch, self.micro_batch_size, options.balance_loss_weight or 0
        )
        norm = optax.tree.norm(gradient.of_params)
        clipped = optax.tree.scale(jnp.minimum(1, options.max_grad_norm / norm), gradient.of_params)
        directions, adam = _ADAM.update(clipped, state.adam)
        nudge_biases(nudged := model_of(state.params), gradient.loads, options.router_bias_rate or 0)
        updated = TrainState(jax.tree.map(descend, state.params, directions), nnx.state(nudged, RouterBias), adam)
        # With nothing to score, decay and momentum would still move the weights.
        return optax.tree.where(weights_of(batch).sum() > 0, updated, state), gradient.loss, norm


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _default_micro_batch(batch_size: int, row_length: int) -> int:
    """The largest even split of the batch within a budget of slots."""
    budget = 1024 if jax.default_backend() == "cpu" else 8192
    return max(rows for rows in range(1, max(budget // row_length, 1) + 1) if batch_size % rows == 0)
