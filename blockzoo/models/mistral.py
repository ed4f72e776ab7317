"""Mistral, which is Llama with a sliding window; Ministral 3, which scales far queries; and Mixtral, with experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention, View
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Experts, MixtureOfExperts, SoftmaxRouter
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import WindowedConfig
from blockzoo.options.types import Count, NonNegative, Positive

_BETA = "llama_4_scaling_beta"
_MINISTRAL3_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}


@dataclass(frozen=True, kw_only=True)
class MistralConfig(WindowedConfig):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: int | None = 4096

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers reads a Mistral with `layer_types` as a Ministral."""
        is_ministral = config["model_type"] == "mistral" and "layer_types" in config
        return super().read_json(config | ({"model_type": "ministral"} if is_ministral else {}))


@dataclass(frozen=True, kw_only=True)
class Ministral3Config(MistralConfig):
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None
    llama_4_scaling_beta: NonNegative  # config.json has it among the RoPE settings

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers takes a null `rope_scaling` for this family's YaRN, so plain RoPE is spelled out."""
        config = super().read_json(config | {"rope_parameters": config.get("rope_parameters") or _MINISTRAL3_ROPE})
        return config | {"rope_scaling": config["rope_scaling"] or {"rope_type": "default"}}

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        return super().from_json({**config, _BETA: (config.get("rope_scaling") or {}).get(_BETA) or 0})

    def window_of(self, index: int) -> int | None:
        return self.sliding_window


@dataclass(frozen=True, kw_only=True)
class MixtralConfig(MistralConfig):
    tensor_names: ClassVar[Mapping[str, str]] = {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.down_proj\.": ".w2.",
        r"\.up_proj\.": ".w3.",
    }

    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = None
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    router_aux_loss_coef: NonNegative = 0.001

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().read_json({"rope_theta": 1e6} | config)

    def window_of(self, index: int) -> int | None:
        return self.sliding_window

    @property
    def balance_loss_weight(self) -> float:
        return self.router_aux_loss_coef


class Ministral3Attention(GroupedQueryAttention):
    """Sharpens the attention of a query, by a step for each original context that lies before it."""

    def __init__(self, config: Ministral3Config) -> None:
        super().__init__(config, qkv_bias=False, output_bias=False)
        self.beta = config.llama_4_scaling_beta

    def mix(self, query: Array, key: Array, value: Array, view: View) -> Array:
        contexts = view.queries.position // self.rope.original_max_position_embeddings
        scale = 1 + self.beta * jnp.log1p(jnp.maximum(contexts, 0))
        return super().mix(query * scale[:, None, :, None].astype(query.dtype), key, value, view)


def mistral_layer(config: MistralConfig, index: int) -> DecoderLayer:
    attention = GroupedQueryAttention(config, qkv_bias=False, output_bias=False)
    return DecoderLayer(config, self_attn=attention, mlp=GatedMLP(config.hidden_size, config.intermediate_size))


def ministral3_layer(config: Ministral3Config, index: int) -> DecoderLayer:
    mlp = GatedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=Ministral3Attention(config), mlp=mlp)


def mixtral_layer(config: MixtralConfig, index: int) -> DecoderLayer:
    router = SoftmaxRouter(config.hidden_size, config.num_local_experts, config.num_experts_per_tok)
    experts = Experts(config.num_local_experts, config.hidden_size, config.intermediate_size)
    attention = GroupedQueryAttention(config, qkv_bias=False, output_bias=False)
    return DecoderLayer(config, self_attn=attention, mlp=MixtureOfExperts(router, experts))


register_built_in("mistral", "MistralForCausalLM", MistralConfig, mistral_layer)
register_built_in("ministral", "MinistralForCausalLM", MistralConfig, mistral_layer)
register_built_in("ministral3", "Ministral3ForCausalLM", Ministral3Config, ministral3_layer)
register_built_in("mixtral", "MixtralForCausalLM", MixtralConfig, mixtral_layer)
