"""Flash attention for GPUs, in Pallas. It derives its mask from the slots, and visits only tiles that may be seen.

A program owns one tile of one head, and loops over a list of the other side's tiles. That loop runs inside the kernel,
so its length costs no wait for the host. Tiles that are seen whole come first, and need no mask.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import CLEAN, PADDING, Slots, is_visible
from blockzoo.ops.residuals import kept

BACKEND = "jax.experimental.pallas.triton"  # JAX 0.12.2 has dropped it
LOWEST = -1e30
LOG2_E = math.log2(math.e)  # scores are kept in base 2, for which a GPU has an instruction
_FAR = 2**29
_SLOT_BYTES = 256  # of a head of 128 in bfloat16, for which the tilings are tuned

Ref = Any  # Pallas's reference to a block of an array


class _Tiling(NamedTuple):
    own: int  # the slots in a program's own tile
    other: int  # and in each tile of its loop
    warps: int
    stages: int  # tiles that are being loaded at once


_FORWARD = _Tiling(128, 64, warps=8, stages=3)
_BY_QUERY = _Tiling(128, 64, warps=8, stages=3)
_BY_KEY = _Tiling(64, 64, warps=4, stages=2)


class _Settings(NamedTuple):
    window: int | None
    slot_bytes: int
    interpret: bool

    def fitted(self, tiling: _Tiling) -> _Tiling:
        """Wider slots get shorter tiles, or those would not fit in shared memory."""
        times = max(self.slot_bytes // _SLOT_BYTES, 1)
        return tiling if times == 1 else _Tiling(64 // times, 64 // times, warps=4, stages=2)


class TilePairs(NamedTuple):
    """Each field is [b, query tiles, key tiles]."""

    seen: Array  # some query may see some key; this can hold a few pairs too many
    whole: Array  # every query sees every key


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
    """Padding attends to nothing here, and gets zeros."""
    (*_, length, size), value_size = query.shape, value.shape[-1]
    settings = _Settings(window, power_of_two(max(size, value_size)) * query.dtype.itemsize, interpret)
    tile = max(max(settings.fitted(tiling)[:2]) for tiling in (_FORWARD, _BY_QUERY, _BY_KEY))

    def padded(x: Array) -> Array:
        features = power_of_two(x.shape[-1])
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -x.shape[-2] % tile), (0, features - x.shape[-1])])

    sinks = jnp.full(query.shape[1:3], LOWEST, jnp.float32) if sinks is None else sinks
    inputs = *map(padded, (query, key, value)), sinks, queries.padded(tile), keys.padded(tile)
    return _attend(settings, *inputs)[..., :length, :value_size]


def tile_pairs(queries: Slots, keys: Slots, query_tile: int, key_tile: int, window: int | None) -> TilePairs:
    """Which pairs of tiles need work, judged by the range of each field in a tile."""

    def ranges(slots: Slots, counts: Array | bool, tile: int, axis: int) -> tuple[Slots, Slots]:
        def extreme(reduce: Callable[..., Array], neutral: int) -> Slots:
            tiles = (jnp.where(counts, x, neutral).reshape(len(x), -1, tile) for x in slots)
            return Slots(*(reduce(x, axis=-1) for x in tiles)).expanded(axis)

        return extreme(jnp.min, _FAR), extreme(jnp.max, -_FAR)

    of_queries, of_keys = (
        partial(ranges, queries, tile=query_tile, axis=2),
        partial(ranges, keys, tile=key_tile, axis=1),
    )
    low, high = of_queries(queries.example != PADDING)
    key_low, key_high = of_keys(keys.example != PADDING)
    first_clean = of_keys((keys.example != PADDING) & (keys.canvas == CLEAN))[0].block
    overlap = Slots(*((a <= d) & (c <= b) for a, b, c, d in zip(low, high, key_low, key_high, strict=True)))
    seen = overlap.example & ((first_clean < high.block) | (overlap.canvas & overlap.block))
    if window is not None:
        seen &= low.position - key_high.position < window

    # With their padding, the tiles must be of one example, and the keys all history.
    (low, high), (key_low, key_high) = of_queries(True), of_keys(True)
    whole = seen & (low.example == key_high.example) & (high.example == key_low.example)
    whole &= (key_high.canvas == CLEAN) & (key_high.block < low.block)
    return TilePairs(seen, whole if window is None else whole & (high.position - key_low.position < window))


def power_of_two(size: int) -> int:
    """Triton takes no other sizes, and its products need 16."""
    return max(1 << (size - 1).bit_length(), 16)


def dot(left: Array, right: Array) -> Array:
    precision = "highest" if right.dtype == jnp.float32 else "default"
    return jnp.dot(left.astype(right.dtype), right, precision=precision, preferred_element_type=jnp.float32)


def softmax_step(carry: tuple[Array, ...], scores: Array, value: Array) -> tuple[Array, ...]:
    """Add a tile of keys to an online softmax. `carry` is the sum of values, the peak score and the total weight."""
    mixed, peak, total = carry
    new_peak = jnp.maximum(peak, scores.max(axis=1))
    weights, fade = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
    return fade[:, None] * mixed + dot(weights, value), new_peak, fade * total + weights.sum(axis=1)


def _masked(scores: Array, query: Slots, key: Slots, window: int | None) -> Array:
    return jnp.where(is_visible(query, key, window) & (query.example != PADDING), scores, -jnp.inf)


def _over_tiles(add_tile: Callable[..., Any], carry: Any, other: tuple, tile: int, visits: tuple) -> Any:
    """`add_tile` takes the carry and a tile of each array of `other`. The last, the slots, is None if all is seen."""
    order, whole, seen = visits

    def step(arrays: tuple, number: Array, carry: Any) -> Any:
        part = jax.ds(order[number] * tile, tile)
        return add_tile(carry, *jax.tree.map(lambda ref: ref[part], arrays))

    carry = jax.lax.fori_loop(0, whole[()], partial(step, (*other[:-1], None)), carry)
    return jax.lax.fori_loop(whole[()], seen[()], partial(step, other), carry)


def _mix_kernel(window: int | None, loop: Callable[..., Any], own: tuple, *outputs: Ref) -> None:
    query, sink, queries = own

    def add_tile(carry: tuple[Array, ...], key: Array, value: Array, keys: Slots | None) -> tuple[Array, ...]:
        scores = dot(query, key.T) * LOG2_E
        if keys is not None:
            scores = _masked(scores, queries.expanded(1), keys.expanded(0), window)
        return softmax_step(carry, scores, value)

    mixed, peak, total = loop(add_tile, (jnp.zeros(outputs[0].shape, jnp.float32), sink, jnp.ones_like(sink)))
    outputs[0][...] = (mixed / total[:, None]).astype(outputs[0].dtype)
    outputs[1][...] = peak + jnp.log(total) * LOG2_E


def _by_query_kernel(window: int | None, loop: Callable[..., Any], own: tuple, output: Ref) -> None:
    query, cotangent, normaliser, baseline, queries = own

    def add_tile(by_query: Array, key: Array, value: Array, keys: Slots | None) -> Array:
        scores = dot(query, key.T) * LOG2_E - normaliser[:, None]
        if keys is not None:
            scores = _masked(scores, queries.expanded(1), keys.expanded(0), window)
        return by_query + dot(jnp.exp2(scores) * (dot(cotangent, value.T) - baseline[:, None]), key)

    output[...] = loop(add_tile, jnp.zeros(output.shape, jnp.float32)).astype(output.dtype)


def _by_key_kernel(window: int | None, loop: Callable[..., Any], own: tuple, *outputs: Ref) -> None:
    """Scores are [keys, queries] here, so that no product needs them transposed."""
    key, value, keys = own

    def add_tile(carry: tuple[Array, ...], *of_queries: Any) -> tuple[Array, ...]:
        query, cotangent, normaliser, baseline, queries = of_queries
        scores = dot(key, query.T) * LOG2_E - normaliser[None]
        if queries is not None:
            scores = _masked(scores, queries.expanded(0), keys.expanded(1), window)
        weights = jnp.exp2(scores)
        by_scores = weights * (dot(value, cotangent.T) - baseline[None])
        return carry[0] + dot(by_scores, query), carry[1] + dot(weights, cotangent)

    sums = loop(add_tile, tuple(jnp.zeros(output.shape, jnp.float32) for output in outputs))
    for output, gradient in zip(outputs, sums, strict=True):
        output[...] = gradient.astype(output.dtype)


def _launch(
    kernel: Callable[..., None], settings: _Settings, tiling: _Tiling, own: tuple, other: tuple, like: list
) -> Any:
    """Run a program for each tile of `own`, over tiles of `other`. The last of each is its slots [b, slots].

    All other arrays are [b, h, g, slots, ...], where an h or a g of 1 is shared. The results are tiled as `own` is.
    """
    from jax.experimental import pallas

    tiling, (batch, heads, groups, length, _) = settings.fitted(tiling), like[0].shape
    if kernel is _by_key_kernel:
        seen, whole = (x.mT for x in tile_pairs(other[-1], own[-1], tiling.other, tiling.own, settings.window))
    else:
        seen, whole = tile_pairs(own[-1], other[-1], tiling.own, tiling.other, settings.window)
    order = jnp.argsort(2 * ~seen + ~whole, axis=-1).astype(jnp.int32)
    visits = order, whole.sum(axis=-1, dtype=jnp.int32), seen.sum(axis=-1, dtype=jnp.int32)
    own_slots, other_slots, visits = jax.tree.map(lambda x: x[:, None, None], (own[-1], other[-1], visits))
    inputs = (*own[:-1], own_slots), (*other[:-1], other_slots), visits

    def block(slots: int | None, x: Any, *, is_whole: bool = False) -> Any:
        def place(tile: Array, head: Array, row: Array) -> tuple:
            h, g = jax.lax.div(head, groups) * (x.shape[1] > 1), jax.lax.rem(head, groups) * (x.shape[2] > 1)
            return row, h, g, 0 if is_whole else tile, *[0] * (x.ndim - 4)

        return pallas.BlockSpec((None, None, None, slots, *x.shape[4:]), place)

    def program(own: tuple, other: tuple, visits: tuple, *outputs: Ref) -> None:
        loop = partial(_over_tiles, other=other, tile=tiling.other, visits=visits)
        kernel(settings.window, loop, jax.tree.map(lambda ref: ref[...], own), *outputs)

    tiled = partial(block, tiling.own)
    blocks: tuple = tiled, lambda x: block(x.shape[3], x, is_whole=True), partial(block, None)
    return pallas.pallas_call(
        program,
        out_shape=like,
        grid=(length // tiling.own, heads * groups, batch),
        in_specs=[jax.tree.map(block_of, arrays) for block_of, arrays in zip(blocks, inputs, strict=True)],
        out_specs=[*map(tiled, like)],
        name=f"attention{kernel.__name__.removesuffix('_kernel')}",
        **compiled_with(tiling.warps, tiling.stages, interpret=settings.interpret),
    )(*inputs)


def compiled_with(warps: int, stages: int, *, interpret: bool) -> dict[str, Any]:
    """The keywords of `pallas_call` that pick Triton, or else its emulation."""
    if interpret:
        return {"interpret": True}
    return {"compiler_params": import_module(BACKEND).CompilerParams(num_warps=warps, num_stages=stages)}


def _forward(
    settings: _Settings, query: Array, key: Array, value: Array, sinks: Array, queries: Slots, keys: Slots
) -> tuple[Array, tuple]:
    each = query.shape[:4]
    of_queries = query, jnp.broadcast_to(sinks[..., None] * LOG2_E, each), queries
    of_keys = key[:, :, None], value[:, :, None], keys
    like = [jax.ShapeDtypeStruct((*each, value.shape[-1]), value.dtype), jax.ShapeDtypeStruct(each, jnp.float32)]
    mixed, normaliser = map(kept, _launch(_mix_kernel, settings, _FORWARD, of_queries, of_keys, like))
    return mixed, (query, sinks, queries, of_keys, mixed, normaliser)


def _backward(settings: _Settings, saved: tuple, cotangent: Array) -> tuple:
    query, sinks, queries, of_keys, mixed, normaliser = saved
    baseline = jnp.sum(cotangent.astype(jnp.float32) * mixed, axis=-1)
    of_queries = query, cotangent, normaliser, baseline, queries
    like = [jax.ShapeDtypeStruct(query.shape, query.dtype)]
    (by_query,) = _launch(_by_query_kernel, settings, _BY_QUERY, of_queries, of_keys, like)
    like = [jax.ShapeDtypeStruct((*query.shape[:3], *x.shape[3:]), x.dtype) for x in of_keys[:2]]
    by_head = _launch(_by_key_kernel, settings, _BY_KEY, of_keys, of_queries, like)
    by_key, by_value = (x.sum(axis=2) for x in by_head)
    by_sinks = -(jnp.exp2(sinks[..., None] * LOG2_E - normaliser) * baseline).sum(axis=(0, 3))
    return by_query, by_key, by_value, by_sinks, None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: _Settings, query: Array, key: Array, value: Array, sinks: Array, queries: Slots, keys: Slots
) -> Array:
    return _forward(settings, query, key, value, sinks, queries, keys)[0]


_attend.defvjp(_forward, _backward)
