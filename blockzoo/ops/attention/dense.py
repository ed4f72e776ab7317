"""Attention that computes all scores of its queries: for short rows, a decoding pass, or a strip of a long row."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention.tiled import padded
from blockzoo.ops.residuals import kept

# [b, h, m, n] by [b, h, n, p]. An einsum may swap the two, and XLA then transposes the whole cache in every pass.
_product = partial(jax.lax.dot_general, dimension_numbers=(((3,), (2,)), ((0, 1), (0, 1))))


def dense(
    query: Array,
    key: Array,
    value: Array,
    queries: Slots,
    keys: Slots,
    window: int | None = None,
    sinks: Array | None = None,
) -> Array:
    folded = rearrange(query, "b h g q d -> b h (g q) d")
    scores = _product(folded, key.mT, preferred_element_type=jnp.float32)
    visible = jnp.tile(queries.sees(keys, window), (1, query.shape[2], 1))[:, None]
    scores = jnp.where(visible, scores, jnp.finfo(jnp.float32).min)
    weights = jax.nn.softmax(scores, axis=-1)
    if sinks is not None:  # the keys keep this share
        weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1) - sinks.repeat(query.shape[3], axis=1))[..., None]
    mixed = _product(weights.astype(value.dtype), value)
    return rearrange(mixed, "b h (g q) e -> b h g q e", g=query.shape[2])


def in_strips(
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
    """Dense attention for `tile` queries at a time. No strip is skipped, so the loop has a fixed length."""
    return over_strips(lambda part, slots: dense(part, key, value, slots, keys, window, sinks), query, queries, tile)


def over_strips(attend: Callable[[Array, Slots], Array], query: Array, queries: Slots, size: int) -> Array:
    """Calls `attend` on `size` queries [b, h, g, size, d] and their slots at a time."""
    length = query.shape[3]
    strips = (
        rearrange(padded(query, size), "b h g (n t) d -> n b h g t d", t=size),
        jax.tree.map(lambda field: rearrange(field, "b (n t) -> n b t", t=size), queries.padded(size)),
    )
    # With several strips, the backward pass computes each again, or the masks and scores of all would be kept.
    in_strip = jax.checkpoint(attend) if length > size else attend
    mixed = kept(jax.lax.map(lambda strip: in_strip(*strip), strips))
    return rearrange(mixed, "n b h g t e -> b h g (n t) e")[..., :length, :]
