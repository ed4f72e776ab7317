"""Rotary position embeddings (RoPE), with linear, Llama 3, YaRN and LongRoPE scaling, and Gemma's proportional form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from blockzoo.errors import BlockzooError, validated
from blockzoo.options.types import Count, Positive

_MAX_POSITION = 2**30


@dataclass(frozen=True, kw_only=True)
class Rope:
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    rope_theta: Positive = 10_000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] | None = None
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 2048
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    # longrope
    short_factor: tuple[Positive, ...] | None = None
    long_factor: tuple[Positive, ...] | None = None

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Rope":
        scaling = config.get("rope_scaling") or {}
        values = {
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            "original_max_position_embeddings": config.get("max_position_embeddings"),
            "rope_type": scaling.get("type"),
            **{key: value for key, value in scaling.items() if value is not None},
        }
        values = {key: value for key, value in values.items() if value is not None}
        rope = validated(cls, values, lambda key: f"The RoPE setting {key!r} in config.json")
        if rope.rope_type == "longrope" and "factor" not in values:
            stretched = config.get("max_position_embeddings")
            return replace(
                rope, factor=stretched / rope.original_max_position_embeddings if isinstance(stretched, int) else 1
            )
        if rope.rope_type not in ("default", "proportional") and "factor" not in values:
            raise BlockzooError(f"config.json asks for {rope.rope_type} RoPE scaling but gives no 'factor'. Add it.")
        return rope

    def __call__(self, x: Array, position: Array) -> Array:
        """Rotate x [batch, heads, length, size] by position [batch, length].

        The first `rotated_size` features turn, each with the one half that many after it.
        """
        size = self.rotated_size(x.shape[-1])
        angle = position[:, None, :, None].astype(jnp.float32) * self.frequencies(size)
        # XLA treats sines as cheap, and would compute them again in every layer. `fmod` stops that and changes nothing.
        cos, sin = (jnp.fmod(wave(angle), 2) * self.amplitude for wave in (jnp.cos, jnp.sin))
        first, second = x[..., : size // 2], x[..., size // 2 : size]
        rest = [x[..., size:]] if size < x.shape[-1] else []
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)

    def rotated_size(self, head_size: int) -> int:
        """Proportional RoPE pairs features across the whole head, and leaves its slowest pairs unturned."""
        return head_size if self.rope_type == "proportional" else int(head_size * (self.partial_rotary_factor or 1))

    @property
    def yarn_context(self) -> int:
        """The context that YaRN stretches the original one to. It is 0 for any other RoPE."""
        stretched = min(self.original_max_position_embeddings * self.factor, _MAX_POSITION)
        return int(stretched) if self.rope_type == "yarn" else 0

    @property
    def longest(self) -> int | None:
        """The most tokens that this RoPE can serve, if there is such a limit.

        Past its original context, LongRoPE turns all earlier tokens by other angles too. A token's output would then
        depend on how many follow, which no KV cache and no packed row can give.
        """
        switches = self.rope_type == "longrope" and self.short_factor != self.long_factor
        return self.original_max_position_embeddings if switches else None

    def frequencies(self, size: int) -> np.ndarray:
        """[size / 2]: the angle by which each pair of features turns from one position to the next, in radians.

        Scaling blends each plain frequency with one that is `factor` times lower. `slowed` is the share of the latter.
        """
        plain = self.rope_theta ** -(np.arange(0, size, 2) / size)
        match self.rope_type:
            case "longrope":
                return (plain / np.array(self.short_factor)).astype(np.float32)
            case "proportional":
                turned = int((self.partial_rotary_factor or 1) * size // 2)
                return np.where(np.arange(size // 2) < turned, plain / self.factor, 0).astype(np.float32)
            case "default":
                slowed = np.zeros_like(plain)
            case "linear":
                slowed = np.ones_like(plain)
            case "llama3":
                turns = self.original_max_position_embeddings * plain / math.tau
                slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
            case "yarn":
                slowed = np.interp(np.arange(size // 2), self._yarn_ramp(size), [0, 1])
        return (plain * (1 - slowed + slowed / self.factor)).astype(np.float32)

    @property
    def amplitude(self) -> float:
        """The factor by which queries and keys are scaled, to keep attention as sharp over a longer context."""
        if self.rope_type == "longrope":
            stretch = math.log(max(self.factor, 1), max(self.original_max_position_embeddings, 2))
            return self.attention_factor or math.sqrt(1 + stretch)
        if self.rope_type != "yarn":
            return 1.0
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        return self.attention_factor or self.gain(1.0)

    def gain(self, mscale: float) -> float:
        """YaRN's magnitude correction, which grows with the logarithm of `factor`. It is 1 without scaling."""
        return 1.0 if self.rope_type == "default" else 1 + 0.1 * mscale * math.log(max(self.factor, 1))

    def _yarn_ramp(self, size: int) -> tuple[float, float]:
        """The indices of the feature pairs between which YaRN ramps from plain to slowed frequencies.

        They are the pairs that make `beta_fast` and `beta_slow` full turns over the original context.
        """
        low, high = (
            size / 2 * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        return low, max(high, low + 0.001)
