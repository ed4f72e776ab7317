"""Qwen3, dense and mixture-of-experts. It normalises each head's queries and keys."""

from dataclasses import dataclass

import jax
from jax import Array

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED
from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.decoder import DecoderLayer
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Choice, MixtureOfExperts, Router
from blockzoo.layers.norms import RMSNorm
from blockzoo.models.qwen2 import Qwen2Config
from blockzoo.models.registry import register_architecture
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise BlockzooError("config.json picks more experts a token than there are. Correct num_experts_per_tok.")

    @property
    def has_window_layers(self) -> bool:
        return True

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


class SoftmaxRouter(Router):
    def __init__(self, config: Qwen3MoeConfig) -> None:
        super().__init__(config.hidden_size, config.num_experts)
        self.config = config

    def __call__(self, x: Array) -> Choice:
        scores = jax.nn.softmax(self.logits(x))
        gates, chosen = jax.lax.top_k(scores, self.config.num_experts_per_tok)
        return Choice(scores, chosen, gates / gates.sum(-1, keepdims=True) if self.config.norm_topk_prob else gates)


def qwen3_layer(config: Qwen2Config, index: int) -> DecoderLayer:
    mlp = GatedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=Qwen3Attention(config), mlp=mlp)


def qwen3_moe_layer(config: Qwen3MoeConfig, index: int) -> DecoderLayer:
    if not config.is_sparse(index):
        return qwen3_layer(config, index)
    mlp = MixtureOfExperts(SoftmaxRouter(config), config.moe_intermediate_size)
    return DecoderLayer(config, self_attn=Qwen3Attention(config), mlp=mlp)


register_architecture(
    "qwen3",
    class_name="Qwen3ForCausalLM",
    config=Qwen3Config,
    layer=qwen3_layer,
    contracts=[SHIFTED, SAME_POSITION],
    default_contract=SHIFTED,
)
register_architecture(
    "qwen3_moe",
    class_name="Qwen3MoeForCausalLM",
    config=Qwen3MoeConfig,
    layer=qwen3_moe_layer,
    contracts=[SHIFTED, SAME_POSITION],
    default_contract=SHIFTED,
)
