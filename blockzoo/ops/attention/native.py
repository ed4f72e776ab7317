"""Attention over whole rows on a CPU, by the compiled kernel, which meets only the keys that a few queries see."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.cpu.native import NativeKernels, sink_scores

_MASK_BITS = 32  # kMaskBits in kernels.h


@dataclass(frozen=True)
class NativeAttention:
    kernels: NativeKernels

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        queries: Slots,
        keys: Slots,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """Attends in float32. As in `tiled`, padding attends to nothing, and gets zeros."""
        wide = (x.astype(jnp.float32) for x in (query, key, value))
        return _attend(self.kernels, *wide, sink_scores(sinks, query), _mask_words(queries, keys, window)).astype(
            value.dtype
        )


def _mask_words(queries: Slots, keys: Slots, window: int | None) -> Array:
    """[b, tiles of 32 queries, k]: the mask, with a bit for each query. No byte for each pair is ever stored."""

    def of_tile(tile: Slots) -> Array:
        visible = tile.sees_unless_padding(keys, window)
        return (visible.astype(jnp.uint32) << jnp.arange(_MASK_BITS, dtype=jnp.uint32)[:, None]).sum(1, jnp.uint32)

    tiles = jax.tree.map(lambda field: rearrange(field, "b (n t) -> n b t", t=_MASK_BITS), queries.padded(_MASK_BITS))
    return jax.lax.map(of_tile, tiles).swapaxes(0, 1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernels: NativeKernels, query: Array, key: Array, value: Array, sinks: Array, mask: Array) -> Array:
    return kernels.call("row_attention", [(*query.shape[:4], value.shape[3])], query, key, value, sinks, mask)[0]


def _attention_gradients(kernels: NativeKernels, inputs: tuple[Array, ...], cotangent: Array) -> tuple:
    query, key, value = inputs[:3]
    shapes = [(*query.shape[:3], *x.shape[-2:]) for x in (query, key, value)]
    by_query, by_key, by_value, by_sinks = kernels.call(
        "attention_gradients", [*shapes, query.shape[:3]], *inputs, cotangent
    )
    return by_query, by_key.sum(axis=2), by_value.sum(axis=2), by_sinks.sum(axis=0), None


_attend.defvjp(lambda kernels, *inputs: (_attend(kernels, *inputs), inputs), _attention_gradients)
