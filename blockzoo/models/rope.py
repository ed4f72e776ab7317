"""Rotary position embeddings, and the ways to stretch them to a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.errors import BlockzooError, validated
from blockzoo.options import Count, Positive


@dataclass(frozen=True, kw_only=True)
class Rope:
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Literal[1] | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 2048
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Rope":
        scaling = config.get("rope_scaling") or {}
        values = {
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "original_max_position_embeddings": config.get("max_position_embeddings"),
            "rope_type": scaling.get("type"),
            **scaling,
        }
        values = {key: value for key, value in values.items() if value is not None}
        rope = validated(cls, values, lambda key: f"The RoPE setting {key!r} in config.json")
        if rope.rope_type != "default" and "factor" not in values:
            raise BlockzooError(f"config.json asks for {rope.rope_type} RoPE scaling but gives no 'factor'. Add it.")
        return rope

    def __call__(self, x: Array, position: Array) -> Array:
        """Rotate x [batch, heads, length, size] by position [batch, length]. Feature i pairs with i + size / 2."""
        angle = position[:, None, :, None].astype(jnp.float32) * self.frequencies(x.shape[-1])
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

    def frequencies(self, size: int) -> np.ndarray:
        """[size / 2], in radians a position. Each is a blend of the plain frequency and one `factor` times slower."""
        plain = self.rope_theta ** -(np.arange(0, size, 2) / size)
        match self.rope_type:
            case "default":
                slowed = np.zeros_like(plain)
            case "linear":
                slowed = np.ones_like(plain)
            case "llama3":
                turns = self.original_max_position_embeddings * plain / math.tau
                slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        return (plain * (1 - slowed + slowed / self.factor)).astype(np.float32)
