"""Flash attention for GPUs, in Pallas. It derives its mask from the slots, and visits only tiles that may be seen.

A program owns one tile of one head, and loops over a list of the other side's tiles. That loop runs inside the kernel,
so its length costs no wait for the host. Inside a kernel, t is the slots of a tile.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import CLEAN, PADDING, Slots
from blockzoo.ops.residuals import kept

BACKEND = "jax.experimental.pallas.triton"  # JAX 0.12.2 has dropped it
_TILE_BYTES = 2**14  # about six are in shared memory at once
_LOWEST = -1e30
_FAR = 2**29

Ref = Any  # Pallas's reference to a block of an array


class _Settings(NamedTuple):
    tile: int
    window: int | None
    interpret: bool


def triton(
    query: Array,
    key: Array,
    value: Array,
    queries: Slots,
    keys: Slots,
    window: int | None = None,
    sinks: Array | None = None,
    *,
    interpret: bool = False,
) -> Array:
    """The Pallas attention kernel. Padding attends to nothing here, and gets zeros."""
    *_, length, size = query.shape
    tile = min(_TILE_BYTES // (_power_of_two(size) * query.dtype.itemsize), 64)

    def padded(x: Array) -> Array:
        features = _power_of_two(x.shape[-1])
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % tile), (0, features - x.shape[-1])])

    sinks = jnp.full(query.shape[1:3], _LOWEST, jnp.float32) if sinks is None else sinks
    inputs = *map(padded, (query, key, value)), sinks, queries.padded(tile), keys.padded(tile)
    return _attend(_Settings(tile, window, interpret), *inputs)[..., :length, : value.shape[-1]]


def may_see(queries: Slots, keys: Slots, tile: int, window: int | None) -> Array:
    """[b, query tiles, key tiles]: the pairs to visit, and maybe a few more, from each field's range in a tile."""

    def ranges(slots: Slots, counts: Array, axis: int) -> tuple[Slots, Slots]:
        def extreme(reduce: Callable[..., Array], neutral: int) -> Slots:
            tiles = (jnp.where(counts, x, neutral).reshape(len(x), -1, tile) for x in slots)
            return Slots(*(jnp.expand_dims(reduce(x, axis=-1), axis) for x in tiles))

        return extreme(jnp.min, _FAR), extreme(jnp.max, -_FAR)

    low, high = ranges(queries, queries.example != PADDING, axis=2)
    key_low, key_high = ranges(keys, keys.example != PADDING, axis=1)
    first_clean = ranges(keys, (keys.example != PADDING) & (keys.canvas <= CLEAN), axis=1)[0].block
    overlap = Slots(*((a <= d) & (c <= b) for a, b, c, d in zip(low, high, key_low, key_high, strict=True)))
    seen = overlap.example & ((first_clean < high.block) | (overlap.canvas & overlap.block))
    return seen if window is None else seen & (low.position - key_high.position < window)


def _power_of_two(size: int) -> int:
    """Rounds a size up to a power of two, since Triton takes no others, and to the 16 that its products need."""
    return max(1 << (size - 1).bit_length(), 16)


def _dot(left: Array, right: Array) -> Array:
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jnp.dot(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)


def _tile_of(ref: Ref, index: Array, tile: int) -> Array:
    return ref[jax.ds(index * tile, tile)]


def _scores(settings: _Settings, query: Array, key: Array, queries: Slots, keys: Slots) -> Array:
    visible = queries.sees(keys, settings.window) & (queries.example != PADDING)[:, None]
    return jnp.where(visible, _dot(query, key.T), -jnp.inf)


def _mix_kernel(settings: _Settings, own: tuple, other: tuple, order: Ref, count: Ref, *outputs: Ref) -> None:
    query, sink, queries = jax.tree.map(lambda ref: ref[...], own)

    def add_tile(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        mixed, peak, total = carry
        key, value, keys = jax.tree.map(partial(_tile_of, index=order[step], tile=settings.tile), other)
        scores = _scores(settings, query, key, queries, keys)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights = jnp.exp(scores - new_peak[:, None])
        fade = jnp.exp(peak - new_peak)
        return fade[:, None] * mixed + _dot(weights, value), new_peak, fade * total + weights.sum(axis=1)

    start = jnp.zeros(outputs[0].shape, jnp.float32), sink, jnp.ones_like(sink)
    mixed, peak, total = jax.lax.fori_loop(0, count[()], add_tile, start)
    outputs[0][...] = (mixed / total[:, None]).astype(outputs[0].dtype)
    outputs[1][...] = peak + jnp.log(total)


def _pair_gradients(settings: _Settings, of_queries: tuple, of_keys: tuple) -> tuple[Array, Array]:
    """The attention weights [t, t] of a pair of tiles, and the gradient by their scores."""
    query, cotangent, normaliser, baseline, queries = of_queries
    key, value, keys = of_keys
    weights = jnp.exp(_scores(settings, query, key, queries, keys) - normaliser[:, None])
    return weights, weights * (_dot(cotangent, value.T) - baseline[:, None])


def _by_query_kernel(settings: _Settings, own: tuple, other: tuple, order: Ref, count: Ref, output: Ref) -> None:
    of_queries = jax.tree.map(lambda ref: ref[...], own)

    def add_tile(step: Array, by_query: Array) -> Array:
        of_keys = jax.tree.map(partial(_tile_of, index=order[step], tile=settings.tile), other)
        return by_query + _dot(_pair_gradients(settings, of_queries, of_keys)[1], of_keys[0])

    by_query = jax.lax.fori_loop(0, count[()], add_tile, jnp.zeros(output.shape, jnp.float32))
    output[...] = by_query.astype(output.dtype)


def _by_key_kernel(settings: _Settings, own: tuple, other: tuple, order: Ref, count: Ref, *outputs: Ref) -> None:
    of_keys = jax.tree.map(lambda ref: ref[...], own)

    def add_tile(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        of_queries = jax.tree.map(partial(_tile_of, index=order[step], tile=settings.tile), other)
        weights, by_scores = _pair_gradients(settings, of_queries, of_keys)
        return carry[0] + _dot(by_scores.T, of_queries[0]), carry[1] + _dot(weights.T, of_queries[1])

    zeros = tuple(jnp.zeros(output.shape, jnp.float32) for output in outputs)
    outputs[0][...], outputs[1][...] = jax.lax.fori_loop(0, count[()], add_tile, zeros)


def _launch(kernel: Callable[..., None], settings: _Settings, own: tuple, other: tuple, seen: Array, like: list) -> Any:
    """Run a program for each tile of `own`, over the tiles of `other` that `seen` [b, own tiles, other tiles] marks.

    All arrays are [b, h, g, slots, ...], where an h or a g of 1 is shared. The results are tiled as `own` is.
    """
    from jax.experimental import pallas

    def block(x: Any, slots: int | None, *, is_whole: bool = False) -> Any:
        def place(tile: Array, row: Array, head: Array) -> tuple:
            h, g = jax.lax.div(head, groups) * (x.shape[1] > 1), jax.lax.rem(head, groups) * (x.shape[2] > 1)
            return row, h, g, 0 if is_whole else tile, *[0] * (x.ndim - 4)

        return pallas.BlockSpec((None, None, None, slots, *x.shape[4:]), place)

    batch, heads, groups, *_ = like[0].shape
    seen = seen[:, None, None]
    order = jnp.argsort(~seen, axis=-1).astype(jnp.int32)
    count = seen.sum(axis=-1, dtype=jnp.int32)
    tiled = partial(block, slots=settings.tile)
    whole = jax.tree.map(lambda x: block(x, x.shape[3], is_whole=True), other)
    return pallas.pallas_call(
        partial(kernel, settings),
        out_shape=like,
        grid=(seen.shape[3], batch, heads * groups),
        in_specs=[jax.tree.map(tiled, own), whole, block(order, None), block(count, None)],
        out_specs=[*map(tiled, like)],
        compiler_params=None if settings.interpret else import_module(BACKEND).CompilerParams(num_stages=2),
        interpret=settings.interpret,
    )(own, other, order, count)


def _shared(slots: Slots) -> Slots:
    return Slots(*(field[:, None, None] for field in slots))


def _forward(
    settings: _Settings, query: Array, key: Array, value: Array, sinks: Array, queries: Slots, keys: Slots
) -> tuple[Array, tuple]:
    seen = may_see(queries, keys, settings.tile, settings.window)
    each = query.shape[:4]
    sinks = jnp.broadcast_to(sinks[..., None], each)
    of_keys = key[:, :, None], value[:, :, None], _shared(keys)
    like = [jax.ShapeDtypeStruct((*each, value.shape[-1]), value.dtype), jax.ShapeDtypeStruct(each, jnp.float32)]
    mixed, normaliser = map(kept, _launch(_mix_kernel, settings, (query, sinks, _shared(queries)), of_keys, seen, like))
    return mixed, (query, sinks, queries, of_keys, seen, mixed, normaliser)


def _backward(settings: _Settings, saved: tuple, cotangent: Array) -> tuple:
    query, sinks, queries, of_keys, seen, mixed, normaliser = saved
    baseline = jnp.sum(cotangent.astype(jnp.float32) * mixed, axis=-1)
    of_queries = query, cotangent, normaliser, baseline, _shared(queries)
    like = [jax.ShapeDtypeStruct(query.shape, query.dtype)]
    (by_query,) = _launch(_by_query_kernel, settings, of_queries, of_keys, seen, like)
    like = [jax.ShapeDtypeStruct((*query.shape[:3], *x.shape[3:]), jnp.float32) for x in of_keys[:2]]
    by_head = _launch(_by_key_kernel, settings, of_keys, of_queries, seen.mT, like)
    by_key, by_value = (x.sum(axis=2).astype(own.dtype) for x, own in zip(by_head, of_keys[:2], strict=True))
    return by_query, by_key, by_value, -(jnp.exp(sinks - normaliser) * baseline).sum(axis=(0, 3)), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: _Settings, query: Array, key: Array, value: Array, sinks: Array, queries: Slots, keys: Slots
) -> Array:
    return _forward(settings, query, key, value, sinks, queries, keys)[0]


_attend.defvjp(_forward, _backward)
