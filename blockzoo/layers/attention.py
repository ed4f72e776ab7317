"""Block-causal attention, which every family shares. Its mask comes from `Slots`, so it knows nothing of diffusion.

Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
"""

from dataclasses import dataclass
from typing import Protocol

from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache import NO_CACHE, KVLayer, LayerCache, NoCache
from blockzoo.layers.linear import Linear
from blockzoo.layers.rope import Rope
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

    @property
    def has_cache(self) -> bool:
        return not isinstance(self.cache, NoCache)

    def remember(self, *states: Array) -> tuple[Array, ...]:
        """Put the new slots' states [b, h, q, d] into the cache, and return those of all keys [b, h, k, d]."""
        self.cache, states = self.cache.update(states)
        return states


def attend(query: Array, key: Array, value: Array, view: View, scale: float) -> Array:
    """Block-causal attention of query [b, h * g, q, d] on key [b, h, k, d] and value [b, h, k, e]."""
    grouped = rearrange(query * scale, "b (h g) q d -> b h g q d", h=key.shape[1])
    if isinstance(view.cache, KVLayer):
        mixed = view.backend.cached_attention(grouped, key, value, view.queries, view.keys)
    else:
        kernel = view.backend.row_attention(key.shape[2])
        # On a mesh, each device takes some rows, heads and queries, and all the keys of those rows and heads.
        rows, heads = dividing_axes(ROWS, len(key)), dividing_axes(HEADS, key.shape[1])
        slots = dividing_axes(SLOTS, query.shape[2])
        own, shared = spec(rows, heads, WHOLE, slots), spec(rows, heads)
        split = on_each_device(kernel, (own, shared, shared, spec(rows, slots), spec(rows)), own)
        mixed = split(grouped, key, value, view.queries, view.keys)
    return rearrange(mixed, "b h g q e -> b (h g) q e")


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
    def __init__(self, config: AttentionConfig, *, qkv_bias: bool, output_bias: bool) -> None:
        self.head_size, self.rope = config.head_size, config.rope
        queries, keys = config.num_attention_heads * self.head_size, config.key_value_heads * self.head_size
        self.q_proj = Linear(config.hidden_size, queries, bias=qkv_bias)
        self.k_proj = Linear(config.hidden_size, keys, bias=qkv_bias)
        self.v_proj = Linear(config.hidden_size, keys, bias=qkv_bias)
        self.o_proj = Linear(queries, config.hidden_size, bias=output_bias)

    def __call__(self, x: Array, view: View) -> Array:
        query, key, value = self.heads(x)
        position = view.queries.position
        key, value = view.remember(self.rope(key, position), value)
        mixed = attend(self.rope(query, position), key, value, view, scale=self.head_size**-0.5)
        return self.o_proj(join_heads(mixed))

    def heads(self, x: Array) -> tuple[Array, ...]:
        """Queries, keys and values, before RoPE."""
        return tuple(split_heads(linear(x), self.head_size) for linear in (self.q_proj, self.k_proj, self.v_proj))
