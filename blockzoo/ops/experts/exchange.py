"""Expert parallelism: an all-to-all sends each assignment to the device that holds its expert, and back.

Shapes are fixed, so one round takes at most c assignments from each device to each other. That is twice an even share,
so one round usually does. More follow only if routing is more uneven than that.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.ops.experts.tiles import take
from blockzoo.options.model import MESH_AXES

_ROOM = 2  # in even shares


def exchanged(
    mix: Callable[[Array, Array, Array], Array], x: Array, gates: Array, chosen: Array, held: int, axes: tuple[str, ...]
) -> Array:
    """Mixes experts across devices. x is [n, d], and the others [n, k]. `mix` runs this device's `held` experts."""
    devices = jax.lax.axis_size(axes)
    choices = chosen.shape[1]
    count = chosen.size
    capacity = min(-(-_ROOM * count // devices), count)
    rounds = -(-count // capacity)
    owner = chosen.ravel() // held
    order = jnp.argsort(owner)
    counts = jnp.bincount(owner, length=devices)
    swap = partial(jax.lax.all_to_all, axis_name=axes, split_axis=0, concat_axis=0, tiled=True)

    def one_round(number: Array | int) -> Array:
        rank = number * capacity + jnp.arange(capacity)
        places = (jnp.cumsum(counts) - counts)[:, None] + rank
        sent = jnp.where(rank < counts[:, None], order[places], count).ravel()  # [devices * c]
        experts = jnp.where(sent < count, chosen.ravel()[sent] % held, held)
        results = mix(swap(take(x, sent // choices)), jnp.ones((len(sent), 1), x.dtype), swap(experts)[:, None])
        gated = swap(results) * take(gates.ravel(), sent)[:, None]
        return jnp.zeros_like(x).at[sent // choices].add(gated, mode="drop")

    if rounds == 1:
        return one_round(0)
    # All devices of the mesh take the same branches, since a TPU may hang if only some enter a collective.
    max_count = jax.lax.pmax(counts.max(), MESH_AXES)
    nothing = partial(jnp.zeros_like, x)

    @jax.checkpoint  # or the gradient would keep room for rounds that hardly ever run
    def if_needed(number: Array) -> Array:
        return jax.lax.cond(max_count > number * capacity, partial(one_round, number), nothing)

    def later_rounds() -> Array:
        return jax.lax.scan(lambda y, number: (y + if_needed(number), None), nothing(), jnp.arange(1, rounds))[0]

    # A GPU waits for the host at each branch, so there is only one in the usual case.
    return one_round(0) + jax.lax.cond(max_count > capacity, later_rounds, nothing)
