"""The model families. The layers in `__all__` are public, for building new ones."""

from blockzoo.layers.attention import GroupedQueryAttention, View, attend
from blockzoo.layers.base import parameter
from blockzoo.layers.decoder import DecoderLayer
from blockzoo.layers.linear import Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.norms import RMSNorm
from blockzoo.models import deepseek3, llama3, qwen2, qwen3  # noqa: F401  (importing a family registers it)
from blockzoo.models.config import DecoderConfig

__all__ = [
    "DecoderConfig",
    "DecoderLayer",
    "GatedMLP",
    "GroupedQueryAttention",
    "Linear",
    "RMSNorm",
    "View",
    "attend",
    "parameter",
]
