"""SmolLM3: Llama's layout, in which some layers have no RoPE."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import WindowedConfig
from blockzoo.options.types import Count


@dataclass(frozen=True, kw_only=True)
class SmolLM3Config(WindowedConfig):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    mlp_bias: bool = False
    use_sliding_window: bool = False
    no_rope_layers: tuple[bool, ...] | None = None  # despite its name, true for the layers that have RoPE
    no_rope_layer_interval: Count = 4

    def __post_init__(self) -> None:
        if self.no_rope_layers is not None and len(self.no_rope_layers) < self.num_hidden_layers:
            raise BlockzooError(
                f"'no_rope_layers' in config.json must cover {self.num_hidden_layers} layers. Correct it."
            )
        super().__post_init__()

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().read_json({"rope_theta": 2e6} | config)

    def has_rope(self, index: int) -> bool:
        return self.no_rope_layers[index] if self.no_rope_layers else (index + 1) % self.no_rope_layer_interval != 0

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and not self.has_rope(index)


class AttentionWithoutRope(GroupedQueryAttention):
    def rotate(self, x: Array, position: Array) -> Array:
        return x


def smollm3_layer(config: SmolLM3Config, index: int) -> DecoderLayer:
    attention = GroupedQueryAttention if config.has_rope(index) else AttentionWithoutRope
    return DecoderLayer(
        config,
        self_attn=attention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
        mlp=GatedMLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias),
    )


register_built_in("smollm3", "SmolLM3ForCausalLM", SmolLM3Config, smollm3_layer)
