"""The experts' kernels for accelerators. They are grouped products, in no loop or in one of a fixed length."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.experts.tiles import Expert, Tiles, Weights, mix_tiles, tiles_of
from blockzoo.ops.libraries import import_tokamax
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.quantized import Weight
from blockzoo.ops.residuals import kept

RaggedDot = Callable[[Array, Array, Array], Array]  # as `jax.lax.ragged_dot`

_MIN_ASSIGNMENTS = 32  # for each expert


def batched(
    expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array
) -> Array:
    """Batched products over all tiles, the unused ones too. On a GPU, XLA expands `ragged_dot` to all experts.

    Each tile needs a copy of its expert's weights, so a product takes a quarter as many tiles as there are experts.
    """
    _, experts, assignment = tiles_of(chosen, count := weights[0].shape[0], tile)
    group = min(-(-count // 4), len(experts))
    extra = 0, -len(experts) % group
    experts = jnp.pad(experts, extra)
    assignment = jnp.pad(assignment, (extra, (0, 0)), constant_values=chosen.size)
    groups = Tiles(None, experts.reshape(-1, group), assignment.reshape(-1, group, assignment.shape[1]))

    def compute(x: Array, own: Sequence[Weight]) -> Array:
        return jax.vmap(partial(expert, matmul))(x, [weight.astype(x.dtype) for weight in own])

    return mix_tiles(compute, x, gates.ravel(), weights, groups)


def ragged(
    expert: Expert,
    matmul: Matmul,
    tile: int,
    weights: Weights,
    x: Array,
    gates: Array,
    chosen: Array,
    ragged_dot: RaggedDot = jax.lax.ragged_dot,
) -> Array:
    """One product for each weight, over the assignments sorted by expert. A TPU has a kernel for that."""
    count = weights[0].shape[0]
    order = jnp.argsort(chosen.ravel())
    places = jnp.argsort(order).reshape(chosen.shape)
    experts = chosen.ravel()[order]
    sizes = jnp.diff(jnp.searchsorted(experts, jnp.arange(count + 1), method="compare_all")).astype(jnp.int32)
    is_assigned = experts[:, None] < count  # rows past the last group are not defined, in gradients either

    def product(sorted_x: Array, stack: Weight) -> Array:
        result = kept(ragged_dot(jnp.where(is_assigned, sorted_x, 0), stack.astype(x.dtype).mT, sizes))
        return jnp.where(is_assigned, result, 0)

    own = [weight if len(weight.shape) == 3 else weight[experts] for weight in weights]  # a bias for each assignment
    results = expert(product, _spread(x, order, places), own)
    return _collected(results * gates.ravel()[order, None], order, places)


def tokamax(
    expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array
) -> Array:
    """`ragged` for a GPU, with tokamax's Mosaic kernel."""
    ragged_dot = partial(import_tokamax().ragged_dot, implementation="mosaic")
    return ragged(expert, matmul, tile, weights, x, gates, chosen, ragged_dot)


def suits_tokamax(weights: Weights, x: Array, chosen: Array) -> bool:
    """Whether tokamax pays. Its kernel copies all experts into its own layout, so it needs many assignments."""
    count, *sizes = weights[-1].shape
    is_plain = x.dtype == jnp.bfloat16 and all(isinstance(weight, Array) for weight in weights)
    return is_plain and chosen.size >= _MIN_ASSIGNMENTS * count and all(size % 128 == 0 for size in sizes)


# These two are each other's gradient. JAX would derive a scatter, which a GPU runs slowly and in no fixed order.
@jax.custom_vjp
def _spread(x: Array, order: Array, places: Array) -> Array:
    """[n * k, d]: each token of x, at the `places` [n, k] of its assignments."""
    return x[order // places.shape[1]]


@jax.custom_vjp
def _collected(results: Array, order: Array, places: Array) -> Array:
    """[n, d]: the sum of each token's results."""
    return results[places].sum(axis=1)


_spread.defvjp(lambda x, *own: (_spread(x, *own), own), lambda own, by_y: (_collected(by_y, *own), None, None))
_collected.defvjp(lambda x, *own: (_collected(x, *own), own), lambda own, by_y: (_spread(by_y, *own), None, None))
