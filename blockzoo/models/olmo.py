"""OLMo 2 and 3. Norms stand after each block, and over all heads of the queries and keys. OLMo 3 adds local layers."""

from dataclasses import dataclass
from typing import ClassVar

from flax import nnx
from jax import Array

from blockzoo.layers.attention import GroupedQueryAttention, View, split_heads
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.rope import Rope
from blockzoo.models.config import DecoderConfig
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import FULL, SLIDING, LocalRopeConfig
from blockzoo.options.types import Positive


@dataclass(frozen=True, kw_only=True)
class Olmo2Config(DecoderConfig):
    rms_norm_eps: Positive = 1e-5


@dataclass(frozen=True, kw_only=True)
class Olmo3Config(LocalRopeConfig):
    # For an old-style rope_theta other than this, transformers 5.27 leaves the sliding layers at the default.
    thetas: ClassVar = {FULL: ("rope_theta", 5e5), SLIDING: ("rope_theta", 5e5)}

    rms_norm_eps: Positive = 1e-5
    sliding_window: int | None = 4096

    def slides(self, index: int) -> bool:
        return (index + 1) % 4 != 0


class OlmoAttention(GroupedQueryAttention):
    def __init__(self, config: DecoderConfig, rope: Rope) -> None:
        super().__init__(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self.rope = rope
        self.q_norm = RMSNorm(config.num_attention_heads * config.head_size, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.key_value_heads * config.head_size, config.rms_norm_eps)

    def heads(self, x: Array) -> tuple[Array, ...]:
        states = self.q_norm(self.q_proj(x)), self.k_norm(self.k_proj(x)), self.v_proj(x)
        return tuple(split_heads(state, self.head_size) for state in states)


class OlmoLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, rope: Rope) -> None:
        self.self_attn = OlmoAttention(config, rope)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def __call__(self, x: Array, view: View) -> Array:
        x += self.post_attention_layernorm(self.self_attn(x, view))
        return x + self.post_feedforward_layernorm(self.mlp(x))


register_built_in("olmo2", "Olmo2ForCausalLM", Olmo2Config, lambda config, _: OlmoLayer(config, config.rope))
register_built_in(
    "olmo3", "Olmo3ForCausalLM", Olmo3Config, lambda config, index: OlmoLayer(config, config.rope_of(index))
)
