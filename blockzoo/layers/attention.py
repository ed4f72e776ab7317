"""Block-causal attention, which every family shares. Its mask comes from `Slots`, so it knows nothing of diffusion.

Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.base import NO_CACHE, LayerCache, NoCache, States
from blockzoo.layers.cache.pages import PagedLayer
from blockzoo.layers.linear import Linear
from blockzoo.layers.rope import Rope
from blockzoo.ops.attention.paged import PagedStates
from blockzoo.ops.backend import PORTABLE, Backend
from blockzoo.sharding.mesh import HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import dividing_axes, on_each_device, spec


@dataclass
class View:
    """What one layer's attention works with in one pass: the new slots, the slots that they may see, and its cache."""

    queries: Slots
    keys: Slots
    cache: LayerCache = NO_CACHE
    backend: Backend = PORTABLE
    window: int | None = None  # the layer's sliding window, which `attend` applies
    remembered: States = ()  # what `remember` last returned
    extra: Any = None  # the layer's own input, from its stack's `extra_inputs`

    @property
    def has_cache(self) -> bool:
        return not isinstance(self.cache, NoCache)

    def remember(self, *states: Array) -> tuple[Array, ...]:
        """Put the new slots' states [b, h, q, d] into the cache, and return those of all keys [b, h, k, d]."""
        self.cache, self.remembered = self.cache.update(states)
        return self.remembered


def attend(query: Array, key: Array, value: Array, view: View, scale: float, sinks: Array | None = None) -> Array:
    """Block-causal attention of query [b, h * g, q, d] on key [b, h, k, d] and value [b, h, k, e].

    `sinks` [h * g] are one more score for each query head, which joins the softmax and has no value.
    """
    grouped = rearrange(query * scale, "b (h g) q d -> b h g q d", h=key.shape[1])
    sinks = None if sinks is None else sinks.reshape(grouped.shape[1:3]).astype(jnp.float32)
    if isinstance(view.cache, PagedLayer) and not view.backend.prefills_by_rows(*query.shape[2:]):
        pages = _pages_of(key, value, view.cache.paged(query.shape[2]), view.remembered)
        mixed = view.backend.paged_attention(grouped, pages, view.queries, view.keys, view.window, sinks)
    else:
        mixed = _on_whole_rows(grouped, key, value, view, sinks)
    return rearrange(mixed, "b h g q e -> b (h g) q e")


def _pages_of(key: Array, value: Array, cached: PagedStates, remembered: States) -> PagedStates:
    """The pages to attend to. A cached key and value are read in place, and XLA drops the copies given here."""
    if len(remembered) == 2 and key is remembered[0] and value is remembered[1]:
        return cached
    # The layer has derived them from what it caches, such as a latent. Each row is then one page.
    return PagedStates((key.mT, value), jnp.arange(len(key))[:, None], cached.filled)


def _on_whole_rows(query: Array, key: Array, value: Array, view: View, sinks: Array | None) -> Array:
    kernel = view.backend.row_attention(*key.shape[2:])

    def on_device(query: Array, key: Array, value: Array, queries: Slots, keys: Slots, sinks: Array | None) -> Array:
        return kernel(query, key, value, queries, keys, view.window, sinks)

    # On a mesh, each device takes some rows, heads and queries, and all the keys of those rows and heads.
    rows = dividing_axes(ROWS, len(key))
    heads = dividing_axes(HEADS, key.shape[1])
    slots = dividing_axes(SLOTS, query.shape[3])
    own = spec(rows, heads, WHOLE, slots)
    shared = spec(rows, heads)
    split = on_each_device(on_device, (own, shared, shared, spec(rows, slots), spec(rows), spec(heads)), own)
    return split(query, key, value, view.queries, view.keys, sinks)


def split_heads(x: Array, size: int) -> Array:
    return rearrange(x, "b q (h d) -> b h q d", d=size)


def join_heads(x: Array) -> Array:
    return rearrange(x, "b h q d -> b q (h d)")


class AttentionConfig(Protocol):
    """The part of a model's config that attention reads."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def num_attention_heads(self) -> int: ...
    @property
    def key_value_heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def rope(self) -> Rope: ...


class GroupedQueryAttention(nnx.Module):
    """Llama's attention. A family overrides the steps in which it differs: `heads`, `rotate` or `mix`."""

    def __init__(self, config: AttentionConfig, *, qkv_bias: bool, output_bias: bool) -> None:
        self.head_size = config.head_size
        self.rope = config.rope
        queries = config.num_attention_heads * self.head_size
        keys = config.key_value_heads * self.head_size
        self.q_proj = Linear(config.hidden_size, queries, bias=qkv_bias)
        self.k_proj = Linear(config.hidden_size, keys, bias=qkv_bias)
        self.v_proj = Linear(config.hidden_size, keys, bias=qkv_bias)
        self.o_proj = Linear(queries, config.hidden_size, bias=output_bias)

    def __call__(self, x: Array, view: View) -> Array:
        query, key, value = self.heads(x)
        position = view.queries.position
        key, value = view.remember(self.rotate(key, position), value)
        return self.o_proj(join_heads(self.mix(self.rotate(query, position), key, value, view)))

    def heads(self, x: Array) -> tuple[Array, ...]:
        """Queries, keys and values, before RoPE."""
        return tuple(split_heads(linear(x), self.head_size) for linear in (self.q_proj, self.k_proj, self.v_proj))

    def rotate(self, x: Array, position: Array) -> Array:
        return self.rope(x, position)

    def mix(self, query: Array, key: Array, value: Array, view: View) -> Array:
        return attend(query, key, value, view, scale=self.head_size**-0.5)
