"""The settings that every decoder has, under Hugging Face's names."""

import re
from collections.abc import Mapping, Sized
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError, validated
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.pages import Pages
from blockzoo.layers.cache.ring import Ring
from blockzoo.layers.linear import Embedding
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.rope import Rope
from blockzoo.layers.stack import LayerStack
from blockzoo.models.limits import check_settings
from blockzoo.options.types import Count, Positive
from blockzoo.sharding.parameters import ShardingRules

# From a key that transformers 5 writes to its older name. It applies to the families that declare the older one.
RENAMED_FIELDS = {"num_local_experts": "num_experts"}


def wrapped_name(name: str) -> str:
    """The name that a multimodal model has for a module or a tensor of its text model."""
    return re.sub(r"^model\.", "model.language_model.", name)


def unwrapped_name(name: str) -> str:
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)


class UnusedTensors(NamedTuple):
    """Tensors that a family's files may hold, and that are skipped on loading."""

    prefixes: tuple[str, ...] = ()
    description: str = ""
    config_changes: Mapping[str, Any] = {}  # so that an export's config does not promise them


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The base of each family's config. Defaults are `transformers`' own; a `Literal` refuses what is unimplemented."""

    # Sharding rules for the family's own tensors. They are tried before the shared rules.
    sharding_rules: ClassVar[ShardingRules] = {}
    # Patterns and their replacements, applied in turn. They give the name that a tensor is exported under, both from
    # its path in the model and from any name that files have for it.
    tensor_names: ClassVar[Mapping[str, str]] = {}
    not_adapted: ClassVar[tuple[str, ...]] = ()  # the linear layers that get LoRA only if --lora-targets names them
    float32_tensors: ClassVar[tuple[str, ...]] = ()  # the endings of the paths that a 16-bit dtype must not round
    has_partial_rope: ClassVar[bool] = False  # transformers ignores partial_rotary_factor for most families

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Positive = 1e-6
    initializer_range: Positive = 0.02
    pad_token_id: int | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    rope: Rope

    def __post_init__(self) -> None:
        if not self.rotated_size:
            raise BlockzooError("config.json has more attention heads than its hidden_size. Correct one of the two.")
        if self.num_attention_heads % self.key_value_heads:
            raise BlockzooError(
                f"config.json has {self.num_attention_heads} attention heads, which is no multiple of its "
                f"{self.key_value_heads} key-value heads. Correct num_key_value_heads."
            )
        if self.rotated_size % 2:
            raise BlockzooError(f"config.json gives heads of {self.rotated_size} features. RoPE needs an even number.")
        self.check_rope(self.rope)

    def check_rope(self, rope: Rope) -> None:
        is_partial = rope.partial_rotary_factor not in (None, 1) and rope.rope_type != "proportional"
        if is_partial and not self.has_partial_rope:
            raise BlockzooError(
                f"The RoPE setting 'partial_rotary_factor' in config.json cannot be {rope.partial_rotary_factor}, "
                "since this family rotates whole heads. Remove it."
            )
        pairs = self.rotated_size // 2
        if rope.rope_type == "longrope" and {len(rope.short_factor or ()), len(rope.long_factor or ())} != {pairs}:
            raise BlockzooError(f"LongRoPE needs {pairs} numbers in short_factor and long_factor. Correct config.json.")

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """config.json in the form that fields are read from and that exports hold: RoPE as transformers 4 spells it."""
        config = dict(config)
        # As in transformers, rope_scaling wins over rope_parameters, and a theta inside either wins over the outer one.
        parameters = config.pop("rope_parameters", None)
        if rope := config.get("rope_scaling") or parameters:
            if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
                raise BlockzooError(
                    "The RoPE settings in config.json must be one flat object, the same for all layers."
                )
            scaling = dict(rope)
            if "rope_theta" in scaling:
                config["rope_theta"] = scaling.pop("rope_theta")
            config["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
        return config

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        checked = validated(cls, {**config, "rope": Rope.from_json(config)}, lambda key: f"{key!r} in config.json")
        check_settings({field.name: getattr(checked, field.name) for field in fields(checked)})
        if checked.rope.yarn_context > checked.max_position_embeddings:  # people turn YaRN on by its factor alone
            return replace(checked, max_position_embeddings=checked.rope.yarn_context)
        return checked

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_size(self) -> int:
        """The features of a head that RoPE rotates."""
        return self.rope.rotated_size(self.head_size)

    @property
    def longest_input(self) -> int:
        """The context, as far as this model's RoPE can serve it."""
        return min(self.max_position_embeddings, self.rope.longest or self.max_position_embeddings)

    def require_rope_for(self, length: int, what: str) -> None:
        if self.rope.longest and length > self.rope.longest:
            raise BlockzooError(
                f"{what} is {length:,} tokens, and this model takes {self.rope.longest:,}: past that, LongRoPE changes "
                "the angles of earlier tokens too. Use fewer, or give all tokens the long angles: copy the model with "
                "`blockzoo convert --long-context`, or load it with long_context=True."
            )

    def require_each_layer(self, key: str, values: Sized | None) -> None:
        if values is not None and len(values) < self.num_hidden_layers:
            raise BlockzooError(f"{key!r} in config.json must name all {self.num_hidden_layers} layers. Correct it.")

    def window_of(self, index: int) -> int | None:
        """The sliding window of a layer's attention, if it has one."""
        return None

    def cache_of(self, index: int) -> CacheKind:
        """The kind of KV cache that a layer keeps while it decodes."""
        return Ring(window) if (window := self.window_of(index)) else Pages()

    def make_stack(self, layers: list[Any]) -> LayerStack:
        return LayerStack(self, layers)

    def make_embedding(self) -> Embedding:
        return Embedding(self.vocab_size, self.hidden_size)

    def make_final_norm(self) -> nnx.Module:
        return RMSNorm(self.hidden_size, self.rms_norm_eps)

    def transform_logits(self, logits: Array) -> Array:
        """A family's last step on the logits. They are float32 of any shape, so each must be treated by itself."""
        return logits

    def tensor_name(self, name: str) -> str:
        name = unwrapped_name(name)
        for pattern, replacement in self.tensor_names.items():
            name = re.sub(pattern, replacement, name)
        return name

    def is_untrained(self, name: str) -> bool:
        """Whether files may hold this tensor although the model has no use for it. An export copies it."""
        return name.startswith("mtp.")  # the layers with which other engines predict several tokens

    @property
    def unused_tensors(self) -> UnusedTensors:
        return UnusedTensors()

    @property
    def balance_loss_weight(self) -> float:
        """The default of --balance-loss-weight."""
        return 0.0
