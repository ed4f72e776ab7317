"""Run each token through its chosen experts, and through no others.

Assignments are sorted by expert and cut into tiles of one expert each. A loop runs over the tiles that are in use, so
no token is dropped and only active experts cost time. `ragged_dot` would do the same, but is dense on the CPU.
JAX cannot differentiate a loop of varying length, so a second loop takes the gradient of each tile.
Shapes: b rows, n tokens, k choices a token, e experts, d hidden size, t assignments in a tile.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.backend import Backend
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.weights import Int8Weight, OneOf, Stored, Weight
from blockzoo.sharding.mesh import EXPERTS, HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import dividing_axes, fit_spec, on_each_device, spec

Weights = tuple[Stored, ...]  # the last is [e, d, inner]; the others are [e, inner, d], or biases [e, inner]
Expert = Callable[[Matmul, Array, Sequence[Weight]], Array]  # from x [t, d] and one expert's weights to [t, d]
Compute = Callable[[Array, Sequence[Weight]], Array]


class _Tiles(NamedTuple):
    used: Array  # the count of tiles that hold an assignment
    expert: Array  # [tiles]
    assignment: Array  # [tiles, t]: an index into the n * k assignments, or past them in an empty place


def swiglu(matmul: Matmul, x: Array, weights: Sequence[Weight]) -> Array:
    gate, up, down = weights
    return matmul(jax.nn.silu(matmul(x, gate)) * matmul(x, up), down)


def mix_experts(
    x: Array, gates: Array, chosen: Array, weights: Weights, backend: Backend, expert: Expert = swiglu
) -> Array:
    """The sum over k of gates times the output of the chosen expert. x is [b, length, d], the others [b, length, k].

    A choice of e, one past the last expert, is skipped.
    """
    # Each device holds a slice of some experts, and runs it on its group's tokens. The group sums the results.
    experts, inner = dividing_axes(EXPERTS, weights[0].shape[0]), dividing_axes(HEADS, weights[-1].shape[2])
    tokens = fit_spec((tuple(axis for axis in ROWS if axis not in experts), SLOTS), x.shape)

    def on_device(x: Array, gates: Array, chosen: Array, weights: Weights) -> Array:
        held, flat = weights[0].shape[0], x.reshape(-1, x.shape[-1])
        own = chosen.ravel() - (jax.lax.axis_index(experts) * held if experts else 0)
        largest = min(backend.expert_tile, len(flat))  # a token picks an expert once at most
        tiles = _tiles(jnp.where((own >= 0) & (own < held), own, held), held, largest)
        y = _mix(partial(expert, backend.matmul), flat, gates.ravel().astype(x.dtype), weights, tiles).reshape(x.shape)
        return jax.lax.psum(y, experts + inner) if experts or inner else y

    def split_of(weight: Stored, outputs: tuple[str, ...], inputs: tuple[str, ...]) -> Any:
        of_values = spec(*(experts, outputs, inputs)[: len(weight.shape)])
        specs: tuple[Any, ...] = (of_values, spec(experts, outputs), spec())
        return Int8Weight(*specs) if isinstance(weight, Int8Weight) else of_values

    split = (*(split_of(weight, inner, WHOLE) for weight in weights[:-1]), split_of(weights[-1], WHOLE, inner))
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


def _places(x: Array, gates: Array, tiles: _Tiles, index: Array) -> tuple[Array, Array, Array]:
    """A tile's indices into x, gates and the weights. Those of empty places are past the end, and read as zero."""
    assignment = tiles.assignment[index]
    return assignment // (len(gates) // len(x)), assignment, tiles.expert[index]


def _take(whole: Array, index: Array) -> Array:
    return whole.at[index].get(mode="fill", fill_value=0) if index.ndim else whole[index]


def _add(whole: Array, index: Array, part: Array) -> Array:
    if index.ndim:
        return whole.at[index].add(part, mode="drop")
    return jax.lax.dynamic_update_index_in_dim(whole, whole[index] + part, index, 0)


def _gated(compute: Compute, x: Array, gates: Array, weights: Sequence[Weight]) -> Array:
    return compute(x, weights) * gates[:, None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(compute: Compute, x: Array, gates: Array, weights: Weights, tiles: _Tiles) -> Array:
    def add_tile(index: Array, y: Array) -> Array:
        tokens, assignment, expert = _places(x, gates, tiles, index)
        own = [OneOf(weight, expert) for weight in weights]
        return _add(y, tokens, _gated(compute, _take(x, tokens), _take(gates, assignment), own))

    return jax.lax.fori_loop(0, tiles.used, add_tile, jnp.zeros_like(x))


def _backward(compute: Compute, saved: tuple[Array, Array, Weights, _Tiles], cotangent: Array) -> tuple:
    x, gates, weights, tiles = saved

    def add_tile(index: Array, gradients: Any) -> Any:
        tokens, assignment, expert = _places(x, gates, tiles, index)
        places = tokens, assignment, (expert,) * len(weights)
        pull_back = jax.vjp(partial(_gated, compute), *jax.tree.map(_take, (x, gates, weights), places))[1]
        return jax.tree.map(_add, gradients, places, pull_back(_take(cotangent, tokens)))

    return *jax.lax.fori_loop(0, tiles.used, add_tile, jax.tree.map(jnp.zeros_like, (x, gates, weights))), None


_mix.defvjp(lambda compute, *inputs: (_mix(compute, *inputs), inputs), _backward)
