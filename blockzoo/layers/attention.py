"""The one attention layer. It is told who sees whom, and knows nothing else about diffusion.

Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
"""

from dataclasses import dataclass
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.layers.linear import Linear
from blockzoo.layers.rope import Rope
from blockzoo.ops.attention.dense import dense
from blockzoo.ops.attention.fused import cudnn, splash
from blockzoo.ops.attention.tiled import tiled
from blockzoo.sharding.mesh import HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import constrain, dividing_axes, on_each_device, spec

_LONGEST_DENSE = 256  # up to here, skipping tiles saves less than the loop costs
_FUSED = {"splash": splash, "cudnn": cudnn}


@dataclass
class View:
    """What one layer sees in one pass: the new slots alone, or with a cache, every slot stored there."""

    queries: Slots
    keys: Slots
    write_at: Array | None = None  # [b]: where the new slots go in the cache; None puts them after the stored ones
    stored: tuple[Array, ...] | None = None  # None without a cache
    kernel: str = "xla"

    @property
    def has_cache(self) -> bool:
        return self.stored is not None

    def remember(self, *states: Array) -> tuple[Array, ...]:
        """Store the new slots' states [b, h, q, d], and return those of all keys [b, h, k, d]."""
        if self.stored is None:
            return states
        if self.write_at is None:
            pairs = zip(self.stored, states, strict=False)
            self.stored = tuple(jnp.concatenate(pair, axis=2) for pair in pairs) or states
            return self.stored
        # Keys are stored as [b, h, d, k], which is how the product with the queries reads them.
        old, (key, *others) = self.stored or (None,) * len(states), states
        written = (self._written(x, new, axis=2) for x, new in zip(old[1:], others, strict=True))
        self.stored = (self._written(old[0], key.mT, axis=3), *written)
        return self.stored[0].mT, *self.stored[1:]

    def _written(self, old: Array | None, new: Array, axis: int) -> Array:
        assert self.write_at is not None
        if old is None:
            old = jnp.zeros((*new.shape[:axis], self.keys.position.shape[1], *new.shape[axis + 1 :]), new.dtype)
        # A place for each head makes this a scatter. XLA would turn a single update into copies of the whole cache.
        write = jax.vmap(jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 2)))
        return constrain(write(old, new, jnp.broadcast_to(self.write_at[:, None], new.shape[:2])), ROWS, HEADS)


def attend(query: Array, key: Array, value: Array, view: View, scale: float) -> Array:
    """Block-causal attention of query [b, h * g, q, d] on key [b, h, k, d] and value [b, h, k, e]."""
    grouped = rearrange(query * scale, "b (h g) q d -> b h g q d", h=key.shape[1])
    if view.write_at is not None:  # decoding, with few queries
        mixed = dense(grouped, key, value, view.queries, view.keys)
    else:
        kernel = _FUSED.get(view.kernel) or (tiled if key.shape[2] > _LONGEST_DENSE else dense)
        # A device takes some rows, heads and queries, and all keys for those.
        rows, heads, slots = (
            dividing_axes(ROWS, len(key)),
            dividing_axes(HEADS, key.shape[1]),
            dividing_axes(SLOTS, query.shape[2]),
        )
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
