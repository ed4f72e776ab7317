"""Muon's direction for a draft head's adapters: the momentum, with all of its singular values made about equal.

Every canvas starts from the same few masks, so a few directions may dominate these gradients and hide the rest.
"""

import math
from collections import defaultdict

import jax
import jax.numpy as jnp
from jax import Array

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of Muon's Newton-Schulz iteration (Jordan et al., 2024)
_ITERATIONS = 5
_SIZE = 0.5  # the root mean square of a direction's entries, which puts the learning rate on AdamW's scale


def orthogonalised(matrices: dict[str, Array]) -> dict[str, Array]:
    """Matrices of one shape are taken together, so that compiling does not grow with the model's depth."""
    by_shape = defaultdict(list)
    for name, matrix in matrices.items():
        by_shape[matrix.shape].append(name)
    directions: dict[str, Array] = {}
    for names in by_shape.values():
        stacked = jax.vmap(_direction)(jnp.stack([matrices[name] for name in names]))
        directions.update(zip(names, stacked, strict=True))
    return directions


def _direction(x: Array) -> Array:
    # Not `optax.contrib.scale_by_muon`, whose scaling by shape differs between the versions that we support.
    if x.shape[0] > x.shape[1]:
        return _direction(x.T).T
    a, b, c = _COEFFICIENTS
    x = x / (jnp.linalg.norm(x) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x * _SIZE * x.shape[1] ** 0.5


_FINAL_RATE = 0.1  # of the peak


def learning_rate(step: int, *, peak: float, warmup: int, steps: int) -> float:
    """The rate of step 1, 2 and so on."""
    if step <= warmup:
        return peak * step / warmup
    progress = (step - warmup - 1) / max(steps - warmup - 1, 1)
    return peak * (_FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)
