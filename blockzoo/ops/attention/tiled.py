"""Flash attention in plain XLA. Memory is linear in the length, and tiles that are fully masked cost nothing.

A loop with an online softmax runs over the pairs of a query tile and a key tile that are not fully masked. Its trip
count depends on the data, which JAX cannot differentiate, so the backward pass is a second loop that recomputes scores.
Shapes: n tiles in the batch, t slots in a tile, m = g * t queries of one key-value head in a tile.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from jax.typing import DTypeLike

from blockzoo.contracts.slots import Slots

_LOWEST = -1e30


class _Pairs(NamedTuple):
    queries: Slots  # [n, t]
    keys: Slots
    seen: Array  # the count of pairs that are not fully masked; they come first in the next two fields
    query_tile: Array  # [pairs]
    key_tile: Array


def tiled(
    query: Array,
    key: Array,
    value: Array,
    queries: Slots,
    keys: Slots,
    window: int | None = None,
    sinks: Array | None = None,
    *,
    tile: int,
) -> Array:
    """Attends in tiles of `tile` slots. Padding attends to nothing here, and gets zeros."""
    batch, _, groups, length, _ = query.shape
    query = rearrange(padded(query, tile), "b h g (n t) d -> (b n) h (g t) d", t=tile)
    key, value = (rearrange(padded(x, tile), "b h (n t) d -> (b n) h t d", t=tile) for x in (key, value))
    sinks = None if sinks is None else sinks.astype(jnp.float32).repeat(tile, axis=1)[..., None]  # [h, m, 1]
    mixed = _attend(window, query, key, value, sinks, seen_pairs(queries, keys, tile, window))
    return rearrange(mixed, "(b n) h (g t) e -> b h g (n t) e", b=batch, g=groups)[..., :length, :]


def padded(x: Array, size: int) -> Array:
    """x [..., slots, features], with zeros added up to a multiple of `size` slots."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % size), (0, 0)])


def seen_pairs(queries: Slots, keys: Slots, size: int, window: int | None = None) -> _Pairs:
    queries, keys = queries.padded(size), keys.padded(size)
    batch = len(keys.example)
    key_tiles = keys.example.shape[1] // size

    def seen_by(tile: Slots) -> Array:
        return tile.sees_unless_padding(keys, window).reshape(batch, size, key_tiles, size).any(axis=(1, 3))

    by_tile = jax.tree.map(lambda field: rearrange(field, "b (n t) -> n b t", t=size), queries)
    seen = jax.lax.map(seen_by, by_tile).swapaxes(0, 1)  # [b, query tiles, key tiles]
    row, query_tile, key_tile = jnp.nonzero(seen, size=seen.size)
    queries, keys = jax.tree.map(lambda field: field.reshape(-1, size), (queries, keys))
    return _Pairs(queries, keys, seen.sum(), row * seen.shape[1] + query_tile, row * key_tiles + key_tile)


def _seen(pairs: _Pairs, i: Array, j: Array, length: int, window: int | None) -> Array:
    """[1, m, t]: whether the m queries of tile i see the keys of tile j."""
    queries, keys = (Slots(*(x[at][None] for x in slots)) for slots, at in ((pairs.queries, i), (pairs.keys, j)))
    return jnp.tile(queries.sees_unless_padding(keys, window), (1, length // queries.example.shape[1], 1))


def _product(left: Array, right: Array, dtype: DTypeLike) -> Array:
    """Multiplies [h, a, b] by [h, b, c]. A transposed factor is far slower on a CPU, so callers transpose once."""
    axes = ((2,), (1,)), ((0,), (0,))
    return jax.lax.dot_general(left.astype(dtype), right.astype(dtype), axes, preferred_element_type=jnp.float32)


def _set(whole: Array, tile: Array, part: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(whole, part, tile, 0)


def _forward(
    window: int | None, query: Array, key: Array, value: Array, sinks: Array | None, pairs: _Pairs
) -> tuple[Array, tuple]:
    product = partial(_product, dtype=query.dtype)
    key_columns = key.mT

    def add_pair(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        mixed, peak, total = carry
        i, j = pairs.query_tile[index], pairs.key_tile[index]
        scores = jnp.where(_seen(pairs, i, j, query.shape[2], window), product(query[i], key_columns[j]), -jnp.inf)
        new_peak = jnp.maximum(peak[i], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_peak)
        fade = jnp.exp(peak[i] - new_peak)
        return (
            _set(mixed, i, fade * mixed[i] + product(weights, value[j])),
            _set(peak, i, new_peak),
            _set(total, i, fade * total[i] + weights.sum(-1, keepdims=True)),
        )

    zeros = jnp.zeros((*query.shape[:3], 1), jnp.float32)
    peak, total = (zeros + _LOWEST, zeros) if sinks is None else (zeros + sinks, zeros + 1)
    start = jnp.zeros((*query.shape[:3], value.shape[-1]), jnp.float32), peak, total
    mixed, peak, total = jax.lax.fori_loop(0, pairs.seen, add_pair, start)
    total = jnp.maximum(total, 1)  # it is less only for a query that sees nothing
    mixed = (mixed / total).astype(value.dtype)
    return mixed, (query, key, value, sinks, pairs, mixed, peak + jnp.log(total))


def _backward(window: int | None, saved: tuple, cotangent: Array) -> tuple:
    """The backward pass. Scores are [h, t, m] here, and the queries' gradient is gathered as [h, d, m]."""
    query, key, value, sinks, pairs, mixed, normaliser = saved
    product = partial(_product, dtype=query.dtype)
    normaliser = normaliser.mT
    baseline = jnp.sum(cotangent.astype(jnp.float32) * mixed, axis=-1)[:, :, None]
    query_columns, key_columns, cotangent_columns = query.mT, key.mT, cotangent.mT

    def add_pair(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        by_query, by_key, by_value = carry
        i, j = pairs.query_tile[index], pairs.key_tile[index]
        weights = jnp.exp(product(key[j], query_columns[i]) - normaliser[i])
        weights = jnp.where(_seen(pairs, i, j, query.shape[2], window).mT, weights, 0)
        by_scores = weights * (product(value[j], cotangent_columns[i]) - baseline[i])
        return (
            _set(by_query, i, by_query[i] + product(key_columns[j], by_scores)),
            _set(by_key, j, by_key[j] + product(by_scores, query[i])),
            _set(by_value, j, by_value[j] + product(weights, cotangent[i])),
        )

    zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (query.mT, key, value))
    by_query, by_key, by_value = jax.lax.fori_loop(0, pairs.seen, add_pair, zeros)
    by_sinks = None if sinks is None else -(jnp.exp(sinks.mT - normaliser) * baseline).sum(axis=0).mT
    return by_query.mT.astype(query.dtype), by_key.astype(key.dtype), by_value.astype(value.dtype), by_sinks, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(window: int | None, query: Array, key: Array, value: Array, sinks: Array | None, pairs: _Pairs) -> Array:
    return _forward(window, query, key, value, sinks, pairs)[0]


_attend.defvjp(_forward, _backward)
