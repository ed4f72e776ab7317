"""The experts' kernels for accelerators. They are grouped products, in no loop or in one of a fixed length."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.experts.tiles import Expert, Tiles, Weights, gated, mix_tiles, take, tiles_of
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.weights import Weight


def batched(
    expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array
) -> Array:
    """Batched products over all tiles, the unused ones too. On a GPU, XLA expands `ragged_dot` to all experts.

    Each tile needs a copy of its expert's weights, so a product takes a quarter as many tiles as there are experts.
    """
    _, experts, assignment = tiles_of(chosen, count := weights[0].shape[0], tile)
    group = min(-(-count // 4), len(experts))
    extra = 0, -len(experts) % group
    experts, assignment = jnp.pad(experts, extra), jnp.pad(assignment, (extra, (0, 0)), constant_values=chosen.size)
    groups = Tiles(None, experts.reshape(-1, group), assignment.reshape(-1, group, assignment.shape[1]))

    def compute(x: Array, own: Sequence[Weight]) -> Array:
        return jax.vmap(partial(expert, matmul))(x, [weight.astype(x.dtype) for weight in own])

    return mix_tiles(compute, x, gates.ravel(), weights, groups)


def ragged(expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array) -> Array:
    """A TPU has a kernel for assignments that are sorted by expert."""
    count, order = weights[0].shape[0], jnp.argsort(chosen.ravel())
    experts, sizes = chosen.ravel()[order], jnp.bincount(chosen.ravel(), length=count).astype(jnp.int32)
    tokens = jnp.where(experts < count, order // chosen.shape[1], len(x))

    def product(sorted_x: Array, stack: Weight) -> Array:
        result = jax.lax.ragged_dot(sorted_x, stack.astype(x.dtype).mT, sizes)
        return jnp.where(experts[:, None] < count, result, 0)  # rows past the last group are not defined

    own = [weight if len(weight.shape) == 3 else weight[experts] for weight in weights]  # a bias for each assignment
    results = gated(partial(expert, product), take(x, tokens), gates.ravel()[order], own)
    return jnp.zeros_like(x).at[tokens].add(results, mode="drop")
