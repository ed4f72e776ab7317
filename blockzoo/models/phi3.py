"""Phi-3 and Phi-4: fused projections, and RoPE that may turn only a part of each head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention, split_heads
from blockzoo.layers.linear import Linear
from blockzoo.layers.mlp import gated
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.config import DecoderConfig
from blockzoo.models.registry import register_built_in
from blockzoo.options.types import Count, Positive

_ORIGINAL_CONTEXT = "original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class Phi3Config(DecoderConfig):
    has_partial_rope: ClassVar[bool] = True

    max_position_embeddings: Count = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 takes only the type and the two lists of factors in `rope_scaling`."""
        config = super().read_json(config)
        scaling = dict(config.get("rope_scaling") or {})
        if "partial_rotary_factor" in scaling:
            config["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
        scaling.pop(_ORIGINAL_CONTEXT, None)  # the outer one counts, even where that is left to its default
        kind = scaling.pop("rope_type", scaling.get("type", "default"))
        kind = "longrope" if kind in ("su", "yarn") else kind  # its names in the first configs
        return config | {"rope_scaling": None if kind == "default" else scaling | {"type": kind}}

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        scaling = (config.get("rope_scaling") or {}) | {_ORIGINAL_CONTEXT: config.get(_ORIGINAL_CONTEXT, 4096)}
        return super().from_json({**config, "rope_scaling": scaling})

    def window_of(self, index: int) -> int | None:
        return self.sliding_window


class FusedAttention(GroupedQueryAttention):
    def __init__(self, config: Phi3Config) -> None:
        super().__init__(config, qkv_bias=False, output_bias=False)
        del self.q_proj, self.k_proj, self.v_proj
        queries, keys = config.num_attention_heads, config.key_value_heads
        self.qkv_proj = Linear(config.hidden_size, (queries + 2 * keys) * self.head_size)
        self.first_heads = (queries, queries + keys)  # of the keys, and of the values

    def heads(self, x: Array) -> tuple[Array, ...]:
        return tuple(jnp.split(split_heads(self.qkv_proj(x), self.head_size), self.first_heads, axis=1))


class FusedMLP(nnx.Module):
    def __init__(self, size: int, inner_size: int) -> None:
        self.gate_up_proj = Linear(size, 2 * inner_size)
        self.down_proj = Linear(inner_size, size)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(gated(jax.nn.silu, *jnp.split(self.gate_up_proj(x), 2, axis=-1)))


def phi3_layer(config: Phi3Config, index: int) -> DecoderLayer:
    mlp = FusedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=FusedAttention(config), mlp=mlp)


register_built_in("phi3", "Phi3ForCausalLM", Phi3Config, phi3_layer)
