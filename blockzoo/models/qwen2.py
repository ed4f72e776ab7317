"""Qwen2 and Qwen2.5: Llama's layout, with biases on the queries, keys and values."""

from dataclasses import dataclass

from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import WindowedConfig
from blockzoo.options.types import Count


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(WindowedConfig):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the layers from this one on slide

    def window_of(self, index: int) -> int | None:
        return super().window_of(index) if self.use_sliding_window else None

    def slides(self, index: int) -> bool:
        return index >= self.max_window_layers


def qwen2_layer(config: Qwen2Config, index: int) -> DecoderLayer:
    return DecoderLayer(
        config,
        self_attn=GroupedQueryAttention(config, qkv_bias=True, output_bias=False),  # no config flag says so
        mlp=GatedMLP(config.hidden_size, config.intermediate_size),
    )


register_built_in("qwen2", "Qwen2ForCausalLM", Qwen2Config, qwen2_layer)
