"""LFM2, dense and mixture-of-experts. Most layers have a gated short convolution in the place of attention."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.attention import View
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.recurrent import Recurrent
from blockzoo.layers.linear import Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Experts, MixtureOfExperts, Routing, SigmoidRouter
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.recurrent import Convolution
from blockzoo.layers.stack import feed_forward
from blockzoo.models.config import DecoderConfig
from blockzoo.models.qwen3 import Qwen3Attention
from blockzoo.models.registry import register_built_in
from blockzoo.options.types import Count, Natural, Positive
from blockzoo.sharding.parameters import BY_INPUT, BY_OUTPUT, ShardingRules


@dataclass(frozen=True, kw_only=True)
class Lfm2BaseConfig(DecoderConfig):
    sharding_rules: ClassVar[ShardingRules] = {r"in_proj\.weight$": BY_OUTPUT, r"out_proj\.weight$": BY_INPUT}
    tensor_names: ClassVar[Mapping[str, str]] = {
        r"^model\.norm\b": "model.embedding_norm",
        r"\.([qk])_norm\b": r".\1_layernorm",
        r"\.o_proj\b": ".out_proj",
        r"\.gate_proj\b": ".w1",
        r"\.down_proj\b": ".w2",
        r"\.up_proj\b": ".w3",
        r"\.gate\.e_score_correction_bias$": ".expert_bias",
    }

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 128000
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    attention_bias: Literal[False] = False
    norm_eps: Positive = 1e-5
    conv_bias: bool = False
    conv_L_cache: Count = 3
    layer_types: tuple[Literal["conv", "full_attention"], ...] | None = None
    full_attn_idxs: tuple[int, ...] | None = None  # for a config without layer_types

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_each_layer("layer_types", self.layer_types)
        object.__setattr__(self, "rms_norm_eps", self.norm_eps)

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        config = super().read_json(config)
        if "tie_embedding" in config:
            config["tie_word_embeddings"] = config.pop("tie_embedding")
        return config

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        return super().from_json({"rope_theta": 1e6, **config})

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is not None and index not in self.full_attn_idxs
        return self.layer_types[index] == "conv"

    def cache_of(self, index: int) -> CacheKind:
        return Recurrent(self.conv_L_cache) if self.is_recurrent(index) else super().cache_of(index)

    def make_mlp(self, index: int) -> Any:
        return GatedMLP(self.hidden_size, self.intermediate_size)


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(Lfm2BaseConfig):
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Count = 256

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        older = {"intermediate_size": config["block_ff_dim"]} if "block_ff_dim" in config else {}
        return super().from_json({**config, **older})

    def make_mlp(self, index: int) -> Any:
        width = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if (multiplier := self.block_ffn_dim_multiplier) is not None:
                width = math.ceil(int(multiplier * width) / self.block_multiple_of) * self.block_multiple_of
        return GatedMLP(self.hidden_size, width)


@dataclass(frozen=True, kw_only=True)
class Lfm2MoeConfig(Lfm2BaseConfig):
    num_dense_layers: Natural = 2
    num_experts: Count = 32
    num_experts_per_tok: Count = 4
    moe_intermediate_size: Count = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def make_mlp(self, index: int) -> Any:
        if index < self.num_dense_layers:
            return super().make_mlp(index)
        router = SigmoidRouter(
            self.hidden_size,
            self.num_experts,
            self.num_experts_per_tok,
            scale=self.routed_scaling_factor,
            normalises=self.norm_topk_prob,
            epsilon=1e-6,
            has_bias=self.use_expert_bias,
        )
        return MixtureOfExperts(router, Experts(self.num_experts, self.hidden_size, self.moe_intermediate_size))


class ShortConvolution(nnx.Module):
    def __init__(self, config: Lfm2BaseConfig) -> None:
        size = config.hidden_size
        self.in_proj = Linear(size, 3 * size, bias=config.conv_bias)
        self.conv = Convolution(size, config.conv_L_cache, bias=config.conv_bias)
        self.out_proj = Linear(size, size, bias=config.conv_bias)

    def __call__(self, x: Array, view: View) -> Array:
        input_gate, output_gate, inputs = jnp.split(self.in_proj(x), 3, axis=-1)
        return self.out_proj(output_gate * self.conv(input_gate * inputs, view).astype(x.dtype))


class Lfm2Layer(nnx.Module):
    def __init__(self, config: Lfm2BaseConfig, index: int) -> None:
        self.operator_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.conv = ShortConvolution(config) if config.is_recurrent(index) else None
        self.self_attn = None if config.is_recurrent(index) else Qwen3Attention(config)  # type: ignore[arg-type]
        self.ffn_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.feed_forward = config.make_mlp(index)

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        mixer = self.conv or self.self_attn
        assert mixer
        x += mixer(self.operator_norm(x), view)
        y, routing = feed_forward(self.feed_forward, self.ffn_norm(x), view)
        return x + y, routing


register_built_in("lfm2", "Lfm2ForCausalLM", Lfm2Config, Lfm2Layer)
register_built_in("lfm2_moe", "Lfm2MoeForCausalLM", Lfm2MoeConfig, Lfm2Layer)
