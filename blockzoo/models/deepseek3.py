"""DeepSeek-V3: latent attention, and experts that are picked by group, with a bias that keeps them balanced.

Moonlight and Kimi K2 are built the same way.
Shapes: b batch, h heads, q slots, r latent size, n key features without RoPE, v value features.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import View, attend, join_heads, split_heads
from blockzoo.layers.linear import AbsorbedLinear, Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.moe import Experts, MixtureOfExperts, SigmoidRouter
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.config import DecoderConfig, UnusedTensors
from blockzoo.models.registry import register_built_in
from blockzoo.options.types import Count, Natural, Positive
from blockzoo.sharding.parameters import BY_OUTPUT, ShardingRules

_LATENT_EPSILON = 1e-6  # whatever rms_norm_eps says


@dataclass(frozen=True, kw_only=True)
class DeepseekV3Config(DecoderConfig):
    sharding_rules: ClassVar[ShardingRules] = {r"(q|kv)_b_proj\.weight$": BY_OUTPUT}
    float32_tensors: ClassVar[tuple[str, ...]] = (".gate.weight",)

    max_position_embeddings: Count = 4096
    q_lora_rank: Count | None = 1536  # None is a plain q_proj
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: Natural = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Natural = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Natural = 1
    # transformers ignores these three, so another value would load there and be wrong.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        group_size, rest = divmod(self.n_routed_experts, self.n_group)
        enough = self.topk_group <= self.n_group and self.num_experts_per_tok <= self.topk_group * group_size
        if rest or group_size < 2 or not enough:
            raise BlockzooError(
                "In config.json, n_routed_experts must split into n_group equal groups of at least two, and "
                "topk_group of those must hold num_experts_per_tok experts. Correct these four."
            )

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers knows Kimi K2 only under this family's name."""
        return super().read_json(config | ({"model_type": "deepseek_v3"} if config["model_type"] == "kimi_k2" else {}))

    @property
    def unused_tensors(self) -> UnusedTensors:
        """Files hold the multi-token-prediction layers after the real ones."""
        layers = range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)
        prefixes = tuple(f"model.layers.{index}." for index in layers)
        return UnusedTensors(prefixes, "the multi-token-prediction layer", {"num_nextn_predict_layers": 0})

    @property
    def rotated_size(self) -> int:
        return self.qk_rope_head_dim


class LatentAttention(nnx.Module):
    """Multi-head latent attention. All keys and values come from one latent, which is cached with one RoPE key."""

    def __init__(self, config: DeepseekV3Config) -> None:
        self.config = config
        size = config.hidden_size
        heads = config.num_attention_heads
        bias = config.attention_bias
        self.key_size = config.qk_nope_head_dim + config.qk_rope_head_dim
        if config.q_lora_rank is None:
            self.q_proj = Linear(size, heads * self.key_size)
        else:
            self.q_a_proj = Linear(size, config.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(config.q_lora_rank, _LATENT_EPSILON)
            self.q_b_proj = Linear(config.q_lora_rank, heads * self.key_size)
        self.kv_a_proj_with_mqa = Linear(size, config.kv_lora_rank + config.qk_rope_head_dim, bias=bias)
        self.kv_a_layernorm = RMSNorm(config.kv_lora_rank, _LATENT_EPSILON)
        self.kv_b_proj = AbsorbedLinear(config.kv_lora_rank, heads * (config.qk_nope_head_dim + config.v_head_dim))
        self.o_proj = Linear(heads * config.v_head_dim, size, bias=bias)
        # Under YaRN the attention scores are scaled up here, as well as by RoPE's own amplitude.
        self.scale = self.key_size**-0.5 * config.rope.gain(config.rope.mscale_all_dim) ** 2

    def __call__(self, x: Array, view: View) -> Array:
        config = self.config
        position = view.queries.position
        query = self.q_proj(x) if config.q_lora_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        query, query_rope = jnp.split(split_heads(query, self.key_size), [config.qk_nope_head_dim], axis=-1)
        latent, key_rope = jnp.split(self.kv_a_proj_with_mqa(x), [config.kv_lora_rank], axis=-1)
        query_rope, key_rope = self._rotate(query_rope, position), self._rotate(key_rope[:, None], position)
        mix = self._absorbed if view.has_cache else self._expanded
        return self.o_proj(join_heads(mix(query, query_rope, self.kv_a_layernorm(latent), key_rope, view)))

    def _expanded(self, query: Array, query_rope: Array, latent: Array, key_rope: Array, view: View) -> Array:
        """Make every head's keys and values. That is cheaper when there are as many queries as keys."""
        config = self.config
        both = split_heads(self.kv_b_proj(latent), config.qk_nope_head_dim + config.v_head_dim)
        key, value = jnp.split(both, [config.qk_nope_head_dim], axis=-1)
        key = jnp.concatenate([key, jnp.broadcast_to(key_rope, query_rope.shape)], axis=-1)
        return attend(jnp.concatenate([query, query_rope], axis=-1), key, value, view, self.scale)

    def _absorbed(self, query: Array, query_rope: Array, latent: Array, key_rope: Array, view: View) -> Array:
        """Attend to the latent itself, by absorbing kv_b_proj into the queries and the outputs."""
        config = self.config
        weight = rearrange(self.kv_b_proj.matrix, "(h f) r -> h f r", h=config.num_attention_heads)
        to_key, to_value = jnp.split(weight.astype(query.dtype), [config.qk_nope_head_dim], axis=1)
        query = jnp.concatenate([jnp.einsum("bhqn,hnr->bhqr", query, to_key), query_rope], axis=-1)
        (key,) = view.remember(jnp.concatenate([latent[:, None], key_rope], axis=-1))
        mixed = attend(query, key, key[..., : config.kv_lora_rank], view, self.scale)
        return jnp.einsum("bhqr,hvr->bhqv", mixed, to_value)

    def _rotate(self, x: Array, position: Array) -> Array:
        if self.config.rope_interleave:  # neighbouring features form the pairs
            x = rearrange(x, "b h q (pair two) -> b h q (two pair)", two=2)
        return self.config.rope(x, position)


def deepseek3_layer(config: DeepseekV3Config, index: int) -> DecoderLayer:
    mlp: nnx.Module = GatedMLP(config.hidden_size, config.intermediate_size)
    if index >= config.first_k_dense_replace:
        size = config.hidden_size
        inner_size = config.moe_intermediate_size
        shared = GatedMLP(size, inner_size * config.n_shared_experts) if config.n_shared_experts else None
        router = SigmoidRouter(
            size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            scale=config.routed_scaling_factor,
            normalises=config.norm_topk_prob,
            groups=(config.n_group, config.topk_group),
        )
        mlp = MixtureOfExperts(router, Experts(config.n_routed_experts, size, inner_size), shared)
    return DecoderLayer(config, self_attn=LatentAttention(config), mlp=mlp)


register_built_in("deepseek_v3", "DeepseekV3ForCausalLM", DeepseekV3Config, deepseek3_layer)
register_built_in("kimi_k2", "DeepseekV3ForCausalLM", DeepseekV3Config, deepseek3_layer)
