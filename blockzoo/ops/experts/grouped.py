"""The experts' kernels for accelerators. Each is a few grouped products, with no loop."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.experts.tiles import Expert, Weights, gated, take, tiles_of
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.weights import Weight


@partial(jax.checkpoint, static_argnums=(0, 1, 2))  # or the gradient would keep each tile's copy of its weights
def batched(
    expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array
) -> Array:
    """All tiles in one batched product, with the unused ones. On a GPU, XLA expands `ragged_dot` to all experts."""
    tiles = tiles_of(chosen, weights[0].shape[0], tile)
    tokens, own = tiles.assignment // chosen.shape[1], [weight[tiles.expert].astype(x.dtype) for weight in weights]
    results = jax.vmap(partial(gated, partial(expert, matmul)))(
        take(x, tokens), take(gates.ravel(), tiles.assignment), own
    )
    return jnp.zeros_like(x).at[tokens].add(results, mode="drop")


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
