"""Llama 3, and the models that share its layout, such as SmolLM2."""

from dataclasses import dataclass

from blockzoo.layers.attention import GroupedQueryAttention
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.config import DecoderConfig
from blockzoo.models.registry import register_built_in


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(DecoderConfig):
    mlp_bias: bool = False


def llama_layer(config: LlamaConfig, index: int) -> DecoderLayer:
    return DecoderLayer(
        config,
        self_attn=GroupedQueryAttention(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
        mlp=GatedMLP(config.hidden_size, config.intermediate_size, bias=config.mlp_bias),
    )


register_built_in("llama", "LlamaForCausalLM", LlamaConfig, llama_layer)
