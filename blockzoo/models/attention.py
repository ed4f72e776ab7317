"""The one attention layer. It is told who sees whom, and knows nothing else about diffusion.

Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots, visibility
from blockzoo.models.config import DecoderConfig
from blockzoo.models.layers import Linear

# Above this many keys, the backward pass computes attention weights again instead of storing them.
_LONG_ROW = 512


@dataclass
class View:
    """What one layer sees in one pass: the new slots alone, or with a cache, every slot stored there."""

    queries: Slots
    keys: Slots
    write_at: Array | None = None  # [b]: where the new slots go in the cache; None without one
    stored: tuple[Array, ...] = ()

    @property
    def has_cache(self) -> bool:
        return self.write_at is not None

    def remember(self, *states: Array) -> tuple[Array, ...]:
        """Store the new slots' states [b, h, q, d], and return those of all keys [b, h, k, d]."""
        if self.write_at is None:
            return states
        capacity = self.keys.position.shape[1]
        stored = self.stored or [jnp.zeros((*new.shape[:2], capacity, new.shape[3]), new.dtype) for new in states]
        write = jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        self.stored = tuple(write(old, new, self.write_at) for old, new in zip(stored, states, strict=True))
        return self.stored


def attend(query: Array, key: Array, value: Array, view: View, scale: float) -> Array:
    """Block-causal attention of query [b, h * g, q, d] on key [b, h, k, d] and value [b, h, k, e]."""

    def mix(query: Array, key: Array, value: Array) -> Array:
        grouped = rearrange(query, "b (h g) q d -> b h g q d", h=key.shape[1])
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", grouped, key, preferred_element_type=jnp.float32) * scale
        visible = visibility(view.queries, view.keys)[:, None, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min), axis=-1)
        mixed = jnp.einsum("bhgqk,bhke->bhgqe", weights.astype(value.dtype), value)
        return rearrange(mixed, "b h g q e -> b (h g) q e")

    return (jax.checkpoint(mix) if key.shape[2] > _LONG_ROW else mix)(query, key, value)


def split_heads(x: Array, size: int) -> Array:
    return rearrange(x, "b q (h d) -> b h q d", d=size)


def join_heads(x: Array) -> Array:
    return rearrange(x, "b h q d -> b q (h d)")


class GroupedQueryAttention(nnx.Module):
    def __init__(self, config: DecoderConfig, *, qkv_bias: bool, output_bias: bool) -> None:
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
