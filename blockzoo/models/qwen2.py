"""Qwen2 and Qwen2.5: Llama's layout, with biases on the queries, keys and values."""

from dataclasses import dataclass

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED
from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.decoder import DecoderLayer
from blockzoo.layers.mlp import GatedMLP
from blockzoo.models.config import DecoderConfig
from blockzoo.models.registry import register_architecture
from blockzoo.options.types import Count


@dataclass(frozen=True, kw_only=True)
class Qwen2Config(DecoderConfig):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the layers from this one on would slide
    layer_types: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_sliding_window and self.sliding_window is not None and self.has_window_layers:
            raise BlockzooError(
                "config.json sets use_sliding_window, and sliding-window attention is not supported. "
                f"Set it to false if no example is longer than {self.sliding_window} tokens."
            )

    @property
    def has_window_layers(self) -> bool:
        if self.layer_types is not None:
            return "sliding_attention" in self.layer_types
        return self.max_window_layers < self.num_hidden_layers


def qwen2_layer(config: Qwen2Config, index: int) -> DecoderLayer:
    return DecoderLayer(
        config,
        self_attn=GroupedQueryAttention(config, qkv_bias=True, output_bias=False),  # no config flag says so
        mlp=GatedMLP(config.hidden_size, config.intermediate_size),
    )


register_architecture(
    "qwen2",
    class_name="Qwen2ForCausalLM",
    config=Qwen2Config,
    layer=qwen2_layer,
    contracts=[SHIFTED, SAME_POSITION],
    default_contract=SHIFTED,
)
