"""Architectures, and the layers that they share. The names in `__all__` are public, for building new ones."""

from blockzoo.models import deepseek3, llama3, qwen2, qwen3  # noqa: F401  (importing a family registers it)
from blockzoo.models.attention import GroupedQueryAttention, View, attend
from blockzoo.models.config import DecoderConfig
from blockzoo.models.decoder import DecoderLayer
from blockzoo.models.layers import GatedMLP, Linear, RMSNorm, parameter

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
