"""Run each token through its chosen experts, and through no others.

Assignments are sorted by expert and cut into tiles of one expert each. A loop runs over the tiles that are in use, so
no token is dropped and only active experts cost time. `ragged_dot` would do the same, but is dense on the CPU.
JAX cannot differentiate a loop of varying length, so a second loop takes the gradient of each tile.
Shapes: b rows, n tokens, k choices a token, e experts, d hidden size, t assignments in a tile.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.backend import Backend
from blockzoo.ops.matmul import Matmul
from blockzoo.sharding.mesh import EXPERTS, HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import dividing_axes, fit_spec, on_each_device, spec

Weights = tuple[Array, Array, Array]  # gate, up and down, each [e, out, in]


class _Tiles(NamedTuple):
    used: Array  # the count of tiles that hold an assignment
    expert: Array  # [tiles]
    assignment: Array  # [tiles, t]: an index into the n * k assignments, or past them in an empty place


def mix_experts(x: Array, gates: Array, chosen: Array, weights: Weights, backend: Backend) -> Array:
    """The sum over k of gates times the output of the chosen expert. x is [b, length, d], the others [b, length, k].

    A choice of e, one past the last expert, is skipped.
    """
    # Each device holds a slice of some experts, and runs it on its group's tokens. The group sums the results.
    experts, inner = dividing_axes(EXPERTS, len(weights[0])), dividing_axes(HEADS, weights[0].shape[1])
    tokens = fit_spec((tuple(axis for axis in ROWS if axis not in experts), SLOTS), x.shape)

    def on_device(x: Array, gates: Array, chosen: Array, weights: Weights) -> Array:
        held = len(weights[0])
        own = chosen.ravel() - (jax.lax.axis_index(experts) * held if experts else 0)
        tiles = _tiles(jnp.where((own >= 0) & (own < held), own, held), held, backend.expert_tile)
        y = _mix(backend.matmul, x.reshape(-1, x.shape[-1]), gates.ravel().astype(x.dtype), weights, tiles).reshape(
            x.shape
        )
        return jax.lax.psum(y, experts + inner) if experts or inner else y

    split = (spec(experts, inner), spec(experts, inner), spec(experts, WHOLE, inner))
    return on_each_device(on_device, (tokens, tokens, tokens, split), tokens)(x, gates, chosen, weights)


def _tiles(chosen: Array, experts: int, largest: int) -> _Tiles:
    # Half an expert's average share wastes little on part-filled tiles, and still makes a good matrix product.
    size = min(max(len(chosen) // experts // 2, 8), largest)
    counts = jnp.bincount(chosen, length=experts)
    ends = jnp.cumsum(counts)
    tile_counts = -(-counts // size)
    tile_ends = jnp.cumsum(tile_counts)
    tile = jnp.arange(len(chosen) // size + experts)
    expert = jnp.minimum(jnp.searchsorted(tile_ends, tile, side="right"), experts - 1)
    first = (ends - counts)[expert] + (tile - (tile_ends - tile_counts)[expert]) * size
    place = first[:, None] + jnp.arange(size)
    assignment = jnp.where(place < ends[expert, None], jnp.argsort(chosen)[place], len(chosen))
    return _Tiles(tile_ends[-1], expert, assignment)


def _inputs(x: Array, gates: Array, weights: Weights, tiles: _Tiles, index: Array) -> tuple[tuple, tuple]:
    """A tile's share of (x, gates, weights), and the indices that it was taken from. Empty places read as zero."""
    assignment, expert = tiles.assignment[index], tiles.expert[index]
    places = (assignment // (len(gates) // len(x)), assignment, (expert,) * 3)
    return jax.tree.map(_take, (x, gates, weights), places), places


def _take(whole: Array, index: Array) -> Array:
    return whole.at[index].get(mode="fill", fill_value=0) if index.ndim else whole[index]


def _add(whole: Array, index: Array, part: Array) -> Array:
    if index.ndim:
        return whole.at[index].add(part, mode="drop")
    return jax.lax.dynamic_update_index_in_dim(whole, whole[index] + part, index, 0)


def _expert(matmul: Matmul, x: Array, gates: Array, weights: Weights) -> Array:
    gate, up, down = weights
    return matmul(jax.nn.silu(matmul(x, gate)) * matmul(x, up), down) * gates[:, None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(matmul: Matmul, x: Array, gates: Array, weights: Weights, tiles: _Tiles) -> Array:
    def add_tile(index: Array, y: Array) -> Array:
        inputs, places = _inputs(x, gates, weights, tiles, index)
        return _add(y, places[0], _expert(matmul, *inputs))

    return jax.lax.fori_loop(0, tiles.used, add_tile, jnp.zeros_like(x))


def _backward(matmul: Matmul, saved: tuple[Array, Array, Weights, _Tiles], cotangent: Array) -> tuple:
    x, gates, weights, tiles = saved

    def add_tile(index: Array, gradients: Any) -> Any:
        inputs, places = _inputs(x, gates, weights, tiles, index)
        pull_back = jax.vjp(partial(_expert, matmul), *inputs)[1]
        return jax.tree.map(_add, gradients, places, pull_back(_take(cotangent, places[0])))

    return *jax.lax.fori_loop(0, tiles.used, add_tile, jax.tree.map(jnp.zeros_like, (x, gates, weights))), None


_mix.defvjp(lambda matmul, *inputs: (_mix(matmul, *inputs), inputs), _backward)
