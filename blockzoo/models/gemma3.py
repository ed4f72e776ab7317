"""Gemma 3: local and global layers, norms before and after each block, and a scaled embedding."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention, View, attend
from blockzoo.layers.base import parameter
from blockzoo.layers.linear import Embedding
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.norms import unit_rms
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import FULL, SLIDING, LocalRopeConfig
from blockzoo.options.types import Count, Positive


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(LocalRopeConfig):
    thetas: ClassVar = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}

    # A multimodal config names only the sizes that differ from these.
    vocab_size: Count = 262208
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # transformers reads only the next one
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: Count = 6
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().read_json({"vocab_size": cls.vocab_size} | config)

    def slides(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def make_embedding(self) -> Embedding:
        return ScaledEmbedding(self.vocab_size, self.hidden_size)

    def make_final_norm(self) -> nnx.Module:
        return GemmaNorm(self.hidden_size, self.rms_norm_eps)

    def transform_logits(self, logits: Array) -> Array:
        return soft_capped(logits, self.final_logit_softcapping)


def soft_capped(logits: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


class ScaledEmbedding(Embedding):
    def __call__(self, token_ids: Array) -> Array:
        rows = super().__call__(token_ids).astype(jnp.float32)
        return rows * rows.shape[-1] ** 0.5


class GemmaNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float) -> None:
        self.weight = parameter(size, init="zeros")
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        return (unit_rms(x, self.epsilon) * (1 + self.weight[...].astype(jnp.float32))).astype(x.dtype)


class Gemma3Attention(GroupedQueryAttention):
    def __init__(self, config: Gemma3Config, index: int) -> None:
        super().__init__(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self.rope = config.rope_of(index)
        self.scale = config.query_pre_attn_scalar**-0.5
        self.q_norm = GemmaNorm(config.head_size, config.rms_norm_eps)
        self.k_norm = GemmaNorm(config.head_size, config.rms_norm_eps)

    def heads(self, x: Array) -> tuple[Array, ...]:
        query, key, value = super().heads(x)
        return self.q_norm(query), self.k_norm(key), value

    def mix(self, query: Array, key: Array, value: Array, view: View) -> Array:
        return attend(query, key, value, view, self.scale)


class Gemma3Layer(nnx.Module):
    def __init__(self, config: Gemma3Config, index: int) -> None:
        size = config.hidden_size
        epsilon = config.rms_norm_eps
        self.input_layernorm = GemmaNorm(size, epsilon)
        self.self_attn = Gemma3Attention(config, index)
        self.post_attention_layernorm = GemmaNorm(size, epsilon)
        self.pre_feedforward_layernorm = GemmaNorm(size, epsilon)
        self.mlp = GatedMLP(size, config.intermediate_size, activation=jax.nn.gelu)  # JAX's default is the tanh form
        self.post_feedforward_layernorm = GemmaNorm(size, epsilon)

    def __call__(self, x: Array, view: View) -> Array:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), view))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


register_built_in("gemma3_text", "Gemma3ForCausalLM", Gemma3Config, Gemma3Layer)
