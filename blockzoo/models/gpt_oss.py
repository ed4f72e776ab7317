"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped activation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention, View, attend
from blockzoo.layers.base import as_stored, parameter
from blockzoo.layers.moe import Experts, MixtureOfExperts, SoftmaxRouter
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import WindowedConfig
from blockzoo.ops.experts import mix_experts
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.quantized import Weight
from blockzoo.options.types import Count, NonNegative, Positive
from blockzoo.sharding.parameters import EXPERTS_BY_OUTPUT, ShardingRules

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(WindowedConfig):
    sharding_rules: ClassVar[ShardingRules] = {r"experts\.gate_up_proj$": EXPERTS_BY_OUTPUT}
    tensor_names: ClassVar[Mapping[str, str]] = {r"\.mlp\.gate\.": ".mlp.router."}

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: int | None = 128
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    router_aux_loss_coef: NonNegative = 0.001
    output_router_logits: bool = False

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers takes a config without RoPE settings to mean YaRN, so plain RoPE is spelled out."""
        read = super().read_json(
            {"rope_theta": 150000.0} | config | {"rope_parameters": config.get("rope_parameters") or _YARN}
        )
        return read | {"rope_scaling": read["rope_scaling"] or {"rope_type": "default"}}

    def slides(self, index: int) -> bool:
        return index % 2 == 0

    @property
    def balance_loss_weight(self) -> float:
        """The published weight of 0.9 would rival the loss itself, so it counts only where transformers applies it."""
        return self.router_aux_loss_coef * self.output_router_logits


class SinkAttention(GroupedQueryAttention):
    def __init__(self, config: GptOssConfig) -> None:
        super().__init__(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self.sinks = parameter(config.num_attention_heads)

    def mix(self, query: Array, key: Array, value: Array, view: View) -> Array:
        return attend(query, key, value, view, self.head_size**-0.5, self.sinks[...])


class BiasedRouter(SoftmaxRouter):
    def __init__(self, config: GptOssConfig) -> None:
        super().__init__(config.hidden_size, config.num_local_experts, config.num_experts_per_tok)
        self.bias = parameter(config.num_local_experts)

    def logits(self, x: Array) -> Array:
        return super().logits(x) + self.bias[...]


class ClampedExperts(Experts):
    """A file holds all experts in one tensor. The outputs of `gate_up_proj` alternate between gate and up."""

    narrow_weights = ("gate_up_proj", "down_proj")

    def __init__(self, config: GptOssConfig) -> None:
        count = config.num_local_experts
        size = config.hidden_size
        inner_size = config.intermediate_size
        self.alpha = config.swiglu_alpha
        self.limit = config.swiglu_limit
        self.gate_up_proj = parameter(count, 2 * inner_size, size, transposed=True)
        self.gate_up_proj_bias = parameter(count, 2 * inner_size, init="zeros")
        self.down_proj = parameter(count, size, inner_size, transposed=True)
        self.down_proj_bias = parameter(count, size, init="zeros")

    def __call__(self, x: Array, gates: Array, chosen: Array) -> Array:
        weights = as_stored(self.gate_up_proj), self.gate_up_proj_bias[...], as_stored(self.down_proj)
        # The last bias is added out here, since a mesh sums an expert's output over several devices.
        bias = self.down_proj_bias[...].at[chosen].get(mode="fill", fill_value=0)
        mixed = mix_experts(x, gates, chosen, weights, self.backend, self._expert)
        return mixed + (gates[..., None] * bias).sum(axis=-2).astype(x.dtype)

    def _expert(self, matmul: Matmul, x: Array, weights: Sequence[Weight]) -> Array:
        gate_up, bias, down = weights
        both = matmul(x, gate_up) + bias.astype(x.dtype)
        gate, up = jnp.minimum(both[:, ::2], self.limit), jnp.clip(both[:, 1::2], -self.limit, self.limit)
        return matmul(gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1), down)


def gpt_oss_layer(config: GptOssConfig, index: int) -> DecoderLayer:
    mlp = MixtureOfExperts(BiasedRouter(config), ClampedExperts(config))
    return DecoderLayer(config, self_attn=SinkAttention(config), mlp=mlp)


register_built_in("gpt_oss", "GptOssForCausalLM", GptOssConfig, gpt_oss_layer)
