"""The learning rate schedule, and the optimizer: gradient clipping, AdamW or Muon, and decoupled weight decay."""

import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

_FINAL_RATE = 0.1  # of the peak
_BETAS = (0.9, 0.95)
_MUON_RMS = 0.5  # of the entries of a Muon direction, which puts the learning rate on AdamW's scale


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The rate of step 1, 2 and so on: a linear warm-up, and then a cosine from the peak to its final share."""
    # Optax's schedules run on the device, where they would wait behind the step before.
    if step <= warmup:
        return peak * (step / warmup)
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)  # the cosine's first step has the peak rate too
    return peak * (_FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)


def make_optimizer(
    labels: Any, decays: Any, rate: Array | float, grad_norm: Array | float, max_grad_norm: float, weight_decay: float
) -> Any:
    """The Optax chain of a step. `labels` names each parameter's optimizer, and `decays` says which have decay."""
    directions = {"adamw": optax.scale_by_adam(*_BETAS), "muon": _scale_by_muon()}
    return optax.chain(
        # `optax.clip_by_global_norm` would compute the norm again, and round differently from what stored runs did.
        optax.scale(jnp.minimum(1, max_grad_norm / grad_norm)),
        optax.partition({name: directions[name] for name in sorted(set(jax.tree.leaves(labels)))}, labels),
        optax.add_decayed_weights(weight_decay, mask=decays),
        optax.scale(-rate),
    )


def _scale_by_muon() -> Any:
    """Muon on Adam's state, so that a checkpoint holds the same two moments for every weight. It uses the first."""
    adam = optax.scale_by_adam(*_BETAS)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        _, state = adam.update(gradients, state)
        return orthogonalised(optax.tree.bias_correction(state.mu, _BETAS[0], state.count)), state

    return optax.GradientTransformation(adam.init, update)


def orthogonalised(matrices: Any) -> Any:
    """Muon's direction for each matrix of a tree: the same singular vectors, with about equal singular values.

    Matrices of one shape go through one loop. Apart, they would make compiling slower with every layer of the model.
    As a batch, they would take four times their memory.
    """
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    muon = optax.contrib.scale_by_muon(beta=0, nesterov=False, eps=1e-12, weight_dimension_numbers=axes)
    leaves, structure = jax.tree.flatten(matrices)
    by_shape = defaultdict(list)
    for index, matrix in enumerate(leaves):
        by_shape[matrix.shape].append(index)
    for shape, indices in by_shape.items():
        stacked = jnp.stack([leaves[index] for index in indices])
        directions = jax.lax.map(lambda matrix: muon.update(matrix, muon.init(matrix))[0], stacked)
        for index, direction in zip(indices, directions, strict=True):
            leaves[index] = direction * _MUON_RMS * max(shape[-2:]) ** 0.5
    return jax.tree.unflatten(structure, leaves)
