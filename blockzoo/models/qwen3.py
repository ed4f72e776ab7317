"""Qwen3, dense and mixture-of-experts. It normalises each head's queries and keys."""

from dataclasses import dataclass

from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Experts, MixtureOfExperts, SoftmaxRouter
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.qwen2 import Qwen2Config
from blockzoo.models.registry import register_built_in
from blockzoo.options.types import Count, Natural, NonNegative


@dataclass(frozen=True, kw_only=True)
class Qwen3Config(Qwen2Config):
    head_dim: Count | None = 128


@dataclass(frozen=True, kw_only=True)
class Qwen3MoeConfig(Qwen2Config):
    num_key_value_heads: Count | None = 4
    num_experts: Natural = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None
    router_aux_loss_coef: NonNegative = 0.001

    def window_of(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @property
    def balance_loss_weight(self) -> float:
        return self.router_aux_loss_coef

    def is_sparse(self, index: int) -> bool:
        in_turn = (index + 1) % self.decoder_sparse_step == 0
        return self.num_experts > 0 and in_turn and index not in (self.mlp_only_layers or ())


class Qwen3Attention(GroupedQueryAttention):
    def __init__(self, config: Qwen2Config) -> None:
        super().__init__(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self.q_norm = RMSNorm(config.head_size, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_size, config.rms_norm_eps)

    def heads(self, x: Array) -> tuple[Array, ...]:
        query, key, value = super().heads(x)
        return self.q_norm(query), self.k_norm(key), value


def qwen3_layer(config: Qwen2Config, index: int) -> DecoderLayer:
    mlp = GatedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=Qwen3Attention(config), mlp=mlp)


def qwen3_moe_layer(config: Qwen3MoeConfig, index: int) -> DecoderLayer:
    if not config.is_sparse(index):
        return qwen3_layer(config, index)
    size = config.hidden_size
    router = SoftmaxRouter(size, config.num_experts, config.num_experts_per_tok, normalises=config.norm_topk_prob)
    mlp = MixtureOfExperts(router, Experts(config.num_experts, size, config.moe_intermediate_size))
    return DecoderLayer(config, self_attn=Qwen3Attention(config), mlp=mlp)


register_built_in("qwen3", "Qwen3ForCausalLM", Qwen3Config, qwen3_layer)
register_built_in("qwen3_moe", "Qwen3MoeForCausalLM", Qwen3MoeConfig, qwen3_moe_layer)
