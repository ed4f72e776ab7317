"""Assignments, sorted by expert and cut into tiles of one expert each, and the CPU's kernel over them.

The kernel's loop runs over the tiles that are in use, so only active experts cost time. JAX cannot differentiate a
loop of varying length, so a second loop takes the gradient of each tile. A tile holds t assignments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.matmul import Matmul
from blockzoo.ops.quantized import OneOf, Stored, Weight, WeightFormat

Weights = tuple[Stored, ...]  # the last is [e, d, inner]; the others are [e, inner, d], or biases [e, inner]
Expert = Callable[[Matmul, Array, Sequence[Weight]], Array]  # from x [t, d] and one expert's weights to [t, d]
Compute = Callable[[Array, Sequence[Weight]], Array]
# A kernel takes the largest tile size, and x [n, d] with its gates and choices [n, k]. A choice of e is skipped.
ExpertKernel = Callable[[Expert, Matmul, int, Weights, Array, Array, Array], Array]


class Tiles(NamedTuple):
    """The tiles of a pass. An iteration takes one index of the first axis: a tile, or with a further axis a group."""

    used: Array | None  # the count of tiles that hold an assignment; with None, the loop runs over all
    expert: Array  # [tiles]
    assignment: Array  # [tiles, t]: an index into the n * k assignments, or past them in an empty place

    @property
    def turns(self) -> Array | int:
        return len(self.expert) if self.used is None else self.used


def looped(expert: Expert, matmul: Matmul, tile: int, weights: Weights, x: Array, gates: Array, chosen: Array) -> Array:
    return mix_tiles(partial(expert, matmul), x, gates.ravel(), weights, tiles_of(chosen, weights[0].shape[0], tile))


def tiles_of(chosen: Array, experts: int, max_size: int) -> Tiles:
    # Half an expert's average share wastes little on part-filled tiles, and still makes a good matrix product.
    # A token picks an expert once at most.
    size = min(max(chosen.size // experts // 2, 8), max_size, len(chosen))
    chosen = chosen.ravel()
    counts = jnp.bincount(chosen, length=experts)
    ends = jnp.cumsum(counts)
    tile_counts = -(-counts // size)
    tile_ends = jnp.cumsum(tile_counts)
    tile = jnp.arange(min(len(chosen) // size + experts, len(chosen)))
    expert = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), experts - 1)
    first = (ends - counts)[expert] + (tile - (tile_ends - tile_counts)[expert]) * size
    place = first[:, None] + jnp.arange(size)
    assignment = jnp.where(place < ends[expert, None], jnp.argsort(chosen)[place], len(chosen))
    return Tiles(tile_ends[-1], expert, assignment)


def _places(x: Array, gates: Array, tiles: Tiles, index: Array) -> tuple[Array, Array, Array]:
    """A tile's indices into x, gates and the weights. Those of empty places are past the end, and read as zero."""
    assignment = tiles.assignment[index]
    return assignment // (len(gates) // len(x)), assignment, tiles.expert[index]


def take(whole: Array, index: Array) -> Array:
    return whole.at[index].get(mode="fill", fill_value=0) if index.ndim else whole[index]


def _add(whole: Array, index: Array, part: Array) -> Array:
    if index.ndim:
        return whole.at[index].add(part, mode="drop")
    return jax.lax.dynamic_update_index_in_dim(whole, whole[index] + part, index, 0)


def gated(compute: Compute, x: Array, gates: Array, weights: Sequence[Weight]) -> Array:
    return compute(x, weights) * gates[..., None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def mix_tiles(compute: Compute, x: Array, gates: Array, weights: Weights, tiles: Tiles) -> Array:
    def add_tile(index: Array, y: Array) -> Array:
        tokens, assignment, expert = _places(x, gates, tiles, index)
        own = [OneOf(weight, expert) for weight in weights]
        return _add(y, tokens, gated(compute, take(x, tokens), take(gates, assignment), own))

    return jax.lax.fori_loop(0, tiles.turns, add_tile, jnp.zeros_like(x))


def _backward(compute: Compute, saved: tuple[Array, Array, Weights, Tiles], cotangent: Array) -> tuple:
    x, gates, weights, tiles = saved
    inputs = x, gates, tuple(None if isinstance(weight, WeightFormat) else weight for weight in weights)

    def add_tile(index: Array, gradients: Any) -> Any:
        tokens, assignment, expert = _places(x, gates, tiles, index)

        def of_tile(x: Array, gates: Array, plain: tuple) -> Array:  # a quantized weight is frozen
            own = [OneOf(stack, expert) if one is None else one for one, stack in zip(plain, weights, strict=True)]
            return gated(compute, x, gates, own)

        places = tokens, assignment, jax.tree.map(lambda _: expert, inputs[2])
        pull_back = jax.vjp(of_tile, *jax.tree.map(take, inputs, places))[1]
        return jax.tree.map(_add, gradients, places, pull_back(take(cotangent, tokens)))

    return *jax.lax.fori_loop(0, tiles.turns, add_tile, jax.tree.map(jnp.zeros_like, inputs)), None


mix_tiles.defvjp(lambda compute, *inputs: (mix_tiles(compute, *inputs), inputs), _backward)
