"""The model families. The layers in `__all__` are public, for building new ones."""

from blockzoo.layers.attention import GroupedQueryAttention, View, attend, join_heads, split_heads
from blockzoo.layers.base import parameter
from blockzoo.layers.linear import Embedding, Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models import (  # noqa: F401  (importing a family registers it)
    deepseek3,
    gemma3,
    gemma4,
    gpt_oss,
    lfm2,
    llama3,
    mistral,
    nemotron_h,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from blockzoo.models.config import DecoderConfig
from blockzoo.models.windows import LocalRopeConfig, WindowedConfig

__all__ = [
    "DecoderConfig",
    "DecoderLayer",
    "Embedding",
    "GatedMLP",
    "GroupedQueryAttention",
    "Linear",
    "LocalRopeConfig",
    "RMSNorm",
    "View",
    "WindowedConfig",
    "attend",
    "join_heads",
    "parameter",
    "split_heads",
]
