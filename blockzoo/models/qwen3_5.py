"""Qwen3.5, dense and mixture-of-experts. Three layers in four have Gated DeltaNet in the place of attention.

Qwen3.6 and 3.8 are built the same way.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention, View, join_heads, split_heads
from blockzoo.layers.base import parameter
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.recurrent import Recurrent
from blockzoo.layers.linear import Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Experts, MixtureOfExperts, Routing, SoftmaxRouter
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.recurrent import Convolution, delta_rule
from blockzoo.layers.stack import feed_forward
from blockzoo.models.config import DecoderConfig
from blockzoo.models.gemma3 import GemmaNorm
from blockzoo.models.registry import register_built_in
from blockzoo.ops.delta_rule import Steps
from blockzoo.options.types import Count, NonNegative
from blockzoo.sharding.parameters import BY_INPUT, BY_OUTPUT, ShardingRules


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(DecoderConfig):
    sharding_rules: ClassVar[ShardingRules] = {r"in_proj_(qkv|z)\.weight$": BY_OUTPUT, r"out_proj\.weight$": BY_INPUT}
    has_partial_rope: ClassVar[bool] = True
    float32_tensors: ClassVar[tuple[str, ...]] = (".A_log", ".linear_attn.norm.weight")

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 32768
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Count = 4  # for a config without layer_types
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # transformers ignores these two, so another value would load there and be wrong.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_each_layer("layer_types", self.layer_types)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise BlockzooError(
                "In config.json, linear_num_value_heads must be a multiple of linear_num_key_heads. Correct them."
            )

    @classmethod
    def from_json(cls, config: Any) -> Self:
        return super().from_json({"partial_rotary_factor": 0.25, **config})

    def is_recurrent(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval != 0
        return self.layer_types[index] == "linear_attention"

    def cache_of(self, index: int) -> CacheKind:
        return Recurrent(self.linear_conv_kernel_dim) if self.is_recurrent(index) else super().cache_of(index)

    def make_final_norm(self) -> nnx.Module:
        return GemmaNorm(self.hidden_size, self.rms_norm_eps)

    def make_mlp(self) -> Any:
        return GatedMLP(self.hidden_size, self.intermediate_size)


@dataclass(frozen=True, kw_only=True)
class Qwen35MoeConfig(Qwen35Config):
    intermediate_size: Count = 4096  # of no layer here; a draft head takes its width from it
    num_key_value_heads: Count | None = 2
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: Count = 512
    router_aux_loss_coef: NonNegative = 0.001

    @property
    def balance_loss_weight(self) -> float:
        return self.router_aux_loss_coef

    def make_mlp(self) -> Any:
        return GatedSharedMixture(self)


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: Qwen35Config) -> None:
        size = config.hidden_size
        heads = config.linear_num_value_heads
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = heads * config.linear_value_head_dim
        self.key_size = config.linear_key_head_dim
        self.splits = keys, 2 * keys
        self.in_proj_qkv = Linear(size, 2 * keys + values)
        self.in_proj_z = Linear(size, values)
        self.in_proj_b = Linear(size, heads)
        self.in_proj_a = Linear(size, heads)
        self.conv1d = Convolution(2 * keys + values, config.linear_conv_kernel_dim)
        self.dt_bias = parameter(heads, init="ones")
        self.A_log = parameter(heads, init=_log_uniform)
        self.norm = RMSNorm(config.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = Linear(values, size)

    def __call__(self, x: Array, view: View) -> Array:
        query, key, value = jnp.split(jax.nn.silu(self.conv1d(self.in_proj_qkv(x), view)), self.splits, axis=-1)
        time_step = jax.nn.softplus(self.in_proj_a(x).astype(jnp.float32) + self.dt_bias[...])
        steps = Steps(
            query=self._unit_heads(query) * self.key_size**-0.5,
            key=self._unit_heads(key),
            value=value.reshape(*time_step.shape, -1),
            decay=-jnp.exp(self.A_log[...].astype(jnp.float32)) * time_step,
            rate=jax.nn.sigmoid(self.in_proj_b(x).astype(jnp.float32)),
        )
        mixed = self.norm(delta_rule(steps, view)).reshape(value.shape).astype(x.dtype)
        return self.out_proj(mixed * jax.nn.silu(self.in_proj_z(x)))

    def _unit_heads(self, x: Array) -> Array:
        x = rearrange(x, "b n (h d) -> b n h d", d=self.key_size)
        return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _log_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(rng.uniform(0.01, 16, shape))


class GatedAttention(GroupedQueryAttention):
    """`q_proj` gives each head a query and a gate for its output."""

    def __init__(self, config: Qwen35Config) -> None:
        bias = config.attention_bias
        super().__init__(config, qkv_bias=bias, output_bias=bias)
        self.q_proj = Linear(config.hidden_size, 2 * config.num_attention_heads * self.head_size, bias=bias)
        self.q_norm = GemmaNorm(self.head_size, config.rms_norm_eps)
        self.k_norm = GemmaNorm(self.head_size, config.rms_norm_eps)

    def __call__(self, x: Array, view: View) -> Array:
        query, gate = jnp.split(split_heads(self.q_proj(x), 2 * self.head_size), 2, axis=-1)
        key, value = (split_heads(linear(x), self.head_size) for linear in (self.k_proj, self.v_proj))
        position = view.queries.position
        key, value = view.remember(self.rotate(self.k_norm(key), position), value)
        mixed = self.mix(self.rotate(self.q_norm(query), position), key, value, view)
        return self.o_proj(join_heads(mixed * jax.nn.sigmoid(gate)))


class GatedSharedMixture(MixtureOfExperts):
    def __init__(self, config: Qwen35MoeConfig) -> None:
        size = config.hidden_size
        router = SoftmaxRouter(size, config.num_experts, config.num_experts_per_tok)
        super().__init__(router, Experts(config.num_experts, size, config.moe_intermediate_size))
        self.shared_expert = GatedMLP(size, config.shared_expert_intermediate_size)
        self.shared_expert_gate = Linear(size, 1)

    def __call__(self, x: Array, is_real: Array) -> tuple[Array, Routing]:
        y, routing = super().__call__(x, is_real)
        return y + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x), routing


class Qwen35Layer(nnx.Module):
    def __init__(self, config: Qwen35Config, index: int) -> None:
        self.input_layernorm = GemmaNorm(config.hidden_size, config.rms_norm_eps)
        self.linear_attn = GatedDeltaNet(config) if config.is_recurrent(index) else None
        self.self_attn = None if config.is_recurrent(index) else GatedAttention(config)
        self.post_attention_layernorm = GemmaNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = config.make_mlp()

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        mixer = self.linear_attn or self.self_attn
        assert mixer
        x += mixer(self.input_layernorm(x), view)
        y, routing = feed_forward(self.mlp, self.post_attention_layernorm(x), view)
        return x + y, routing


register_built_in("qwen3_5_text", "Qwen3_5ForCausalLM", Qwen35Config, Qwen35Layer)
register_built_in("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", Qwen35MoeConfig, Qwen35Layer)
