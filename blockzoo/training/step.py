"""One optimizer step: exact accumulation over microbatches, clipping and AdamW."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from blockzoo.data.batch import FIELDS, Batch
from blockzoo.models.decoder import LanguageModel
from blockzoo.options import ExecutionOptions, Keywords, OptimizerOptions
from blockzoo.training.objective import loss

_FINAL_RATE = 0.1  # of the peak
_ADAM = optax.scale_by_adam(b1=0.9, b2=0.95)


class TrainState(NamedTuple):
    params: nnx.State
    adam: optax.OptState


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The rate of step 1, 2 and so on."""
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)
    return peak * (_FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)


def accumulate(
    objective: Callable[[Any, Batch], tuple[Array, Array]], params: Any, batch: Batch, micro_batch_size: int
) -> tuple[Array, Array, Any]:
    """The mean loss, the total weight and the mean's gradient. Sums are divided once, so the split cannot matter."""
    differentiate = jax.value_and_grad(objective, has_aux=True)
    rows = len(batch["token_ids"])
    if micro_batch_size >= rows:
        (total, weight), gradients = differentiate(params, batch)
    else:

        def split(field: Array) -> Array:  # a row of zeros is padding
            padded = jnp.pad(field, [(0, -rows % micro_batch_size), (0, 0)])
            return padded.reshape(-1, micro_batch_size, field.shape[1])

        def add(sums: Any, micro_batch: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, differentiate(params, micro_batch)), None

        zeros = (jnp.zeros(()), jnp.zeros(())), jax.tree.map(jnp.zeros_like, params)
        ((total, weight), gradients), _ = jax.lax.scan(add, zeros, jax.tree.map(split, batch))
    divisor = jnp.where(weight > 0, weight, 1)
    return total / divisor, weight, jax.tree.map(lambda gradient: gradient / divisor, gradients)


class Stepper:
    """Owns the weights and the optimizer's state. It takes over the memory of the model that it is given."""

    def __init__(self, model: LanguageModel, options: Keywords, shape: tuple[int, int]) -> None:
        self._options = options[OptimizerOptions]
        self._micro_batch_size = options[ExecutionOptions].micro_batch_size or _default_micro_batch_size(*shape)
        self._graph, params = nnx.split(model)
        self._state = TrainState(params, _ADAM.init(params))
        batch = {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in FIELDS.items()}
        self._compiled = jax.jit(self._update, donate_argnums=0).lower(self._state, batch, np.float32(0)).compile()

    def step(self, batch: Batch, rate: float) -> tuple[float, float]:
        """The loss, and the gradient's norm before clipping."""
        self._state, mean, norm = self._compiled(self._state, batch, np.float32(rate))
        return float(mean), float(norm)

    def model(self) -> LanguageModel:
        """The model as it stands. It is valid until the next step."""
        return nnx.merge(self._graph, self._state.params)

    def arrays(self) -> dict[str, Array]:
        """The state by name. Checkpoints hold these names, so they must not change."""
        return {_name(path): array for path, array in jax.tree.leaves_with_path(self._state)}

    def restore(self, arrays: dict[str, Array]) -> None:
        self._state = jax.tree.map_with_path(lambda path, _: arrays[_name(path)], self._state)

    def _update(self, state: TrainState, batch: Batch, rate: Array) -> tuple[TrainState, Array, Array]:
        def objective(params: nnx.State, micro_batch: Batch) -> tuple[Array, Array]:
            return loss(nnx.merge(self._graph, params), micro_batch)

        def descend(param: Array, direction: Array) -> Array:
            return param - rate * (direction + self._options.weight_decay * param if param.ndim > 1 else direction)

        mean, weight, gradients = accumulate(objective, state.params, batch, self._micro_batch_size)
        norm = optax.tree.norm(gradients)
        clipped = optax.tree.scale(jnp.minimum(1, self._options.max_grad_norm / norm), gradients)
        directions, adam = _ADAM.update(clipped, state.adam)
        updated = TrainState(jax.tree.map(descend, state.params, directions), adam)
        # With nothing to score, decay and momentum would still move the weights.
        return optax.tree.where(weight > 0, updated, state), mean, norm


def _name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _default_micro_batch_size(batch_size: int, row_length: int) -> int:
    """The largest even split of the batch within a budget of slots."""
    budget = 1024 if jax.default_backend() == "cpu" else 8192
    return max(rows for rows in range(1, max(budget // row_length, 1) + 1) if batch_size % rows == 0)
