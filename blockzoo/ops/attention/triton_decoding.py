"""Flash decoding for GPUs, in Pallas. It reads the KV cache in place, and each row only as far as it is filled.

A pass has too few queries to fill a GPU, so a row's tiles of keys are dealt out to several programs. Their partial
softmaxes are merged afterwards. Shapes: m = g * q queries of one key-value head, s programs that share a row's keys.
"""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention.dense import on_cache_rows
from blockzoo.ops.attention.triton import LOG2_E, LOWEST, Ref, compiled_with, dot, power_of_two, softmax_step

_PROGRAMS = 128  # about one for each multiprocessor
_KEY_TILE = 64
_QUERY_TILE = 64
_WIDEST_HEAD = 256


def triton_decoding(
    query: Array,
    key: Array,
    value: Array,
    queries: Slots,
    keys: Slots,
    window: int | None = None,
    sinks: Array | None = None,
    rows: Array | None = None,
    *,
    interpret: bool = False,
) -> Array:
    """As `on_cache_rows`, which takes the sizes that Triton cannot."""
    from jax.experimental import pallas

    (batch, heads, groups, length, size), (capacity, value_size) = query.shape, value.shape[2:]
    key_tile = min(_KEY_TILE * 256 // max(size * key.dtype.itemsize, 256), capacity & -capacity)
    if key_tile < 16 or any(x != power_of_two(x) or x > _WIDEST_HEAD for x in (size, value_size)):
        return on_cache_rows(query, key, value, queries, keys, window, sinks, rows)

    count = groups * length
    query_tile = min(power_of_two(count), _QUERY_TILE)
    query_tiles = -(-count // query_tile)
    splits = min(max(_PROGRAMS // (batch * heads * query_tiles), 1), capacity // key_tile)
    visible = queries.sees(keys, window)
    used_tiles = jnp.where(visible.any(axis=1), jnp.arange(capacity) // key_tile + 1, 0).max(axis=1)
    mask = jnp.pad(jnp.tile(visible, (1, groups, 1)), [(0, 0), (0, -count % query_tile), (0, 0)]).astype(jnp.int8)
    rows = jnp.arange(batch) if rows is None else jnp.minimum(rows, len(key) - 1)

    like = [jax.ShapeDtypeStruct((batch, heads, splits, count, value_size), jnp.float32 if splits > 1 else value.dtype)]
    like += [jax.ShapeDtypeStruct((batch, heads, splits, count), jnp.float32)]
    parts, normalisers = pallas.pallas_call(
        partial(_kernel, query_tile, key_tile, splits),
        out_shape=like,
        grid=(query_tiles * splits, heads, batch),
        name="attention_on_cache",
        **compiled_with(warps=4, stages=3, interpret=interpret),
    )(rearrange(query, "b h g q d -> b h (g q) d"), key.mT, value, mask, rows, used_tiles)

    if splits == 1 and sinks is None:
        mixed = parts[:, :, 0]
    else:
        mixed = _merged(parts, normalisers, None if sinks is None else sinks.repeat(length, axis=1) * LOG2_E)
    return rearrange(mixed.astype(value.dtype), "b h (g q) e -> b h g q e", g=groups)


def _merged(parts: Array, normalisers: Array, sinks: Array | None) -> Array:
    """[b, h, m, e] from parts [b, h, s, m, e]. The sums are written out, so that XLA makes one kernel of them all."""
    each = list(jnp.unstack(normalisers, axis=2)) + ([] if sinks is None else [sinks])
    peak = reduce(jnp.maximum, each)
    shares = [jnp.exp2(normaliser - peak)[..., None] for normaliser in each]
    return reduce(jnp.add, map(jnp.multiply, jnp.unstack(parts, axis=2), shares)) / reduce(jnp.add, shares)


def _kernel(query_tile: int, key_tile: int, splits: int, *refs: Ref) -> None:
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    query_ref, key_ref, value_ref, mask_ref, rows_ref, used_tiles_ref, part_ref, normaliser_ref = refs
    program, head, index = map(pallas.program_id, range(3))
    split, first = jax.lax.rem(program, splits), jax.lax.div(program, splits) * query_tile
    own, row = jax.ds(first, query_tile), rows_ref[index]
    is_real = first + jnp.arange(query_tile) < query_ref.shape[2]
    query = triton.load(query_ref.at[index, head, own], mask=is_real[:, None], other=0)

    def add_tile(number: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        entries = jax.ds(pallas.multiple_of((number * splits + split) * key_tile, key_tile), key_tile)
        scores = dot(query, key_ref[row, head, :, entries]) * LOG2_E
        scores = jnp.where(mask_ref[index, own, entries] != 0, scores, -jnp.inf)
        return softmax_step(carry, scores, value_ref[row, head, entries])

    zeros = jnp.zeros(query_tile, jnp.float32)
    start = jnp.zeros((query_tile, value_ref.shape[3]), jnp.float32), zeros + LOWEST, zeros + 1
    turns = jax.lax.div(used_tiles_ref[index] - split + splits - 1, splits)
    mixed, peak, total = jax.lax.fori_loop(0, turns, add_tile, start)
    part = (mixed / total[:, None]).astype(part_ref.dtype)
    triton.store(part_ref.at[index, head, split, own], part, mask=is_real[:, None])
    triton.store(normaliser_ref.at[index, head, split, own], peak + jnp.log(total) * LOG2_E, mask=is_real)
