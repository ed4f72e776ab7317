"""The settings that every decoder has, under Hugging Face's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self

from blockzoo.errors import BlockzooError, validated
from blockzoo.layers.rope import Rope
from blockzoo.models.limits import check_settings
from blockzoo.options.types import Count, Positive
from blockzoo.sharding.parameters import ShardingRules

# From a key that transformers 5 writes to its older name. It applies to the families that declare the older one.
RENAMED_FIELDS = {"num_local_experts": "num_experts"}


class UnusedTensors(NamedTuple):
    """Tensors that a family's files may hold, and that are skipped on loading."""

    prefixes: tuple[str, ...] = ()
    description: str = ""
    config_changes: Mapping[str, Any] = {}  # so that an export's config does not promise them


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A family subclasses this. Defaults are those of `transformers`; a `Literal` refuses what is not implemented."""

    # For tensors of the family's own. They are tried before the shared rules.
    sharding_rules: ClassVar[ShardingRules] = {}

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

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        checked = validated(cls, {**config, "rope": Rope.from_json(config)}, lambda key: f"{key!r} in config.json")
        check_settings({field.name: getattr(checked, field.name) for field in fields(checked)})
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
        return self.head_size

    @property
    def unused_tensors(self) -> UnusedTensors:
        return UnusedTensors()

    @property
    def balance_loss_weight(self) -> float:
        """The default of --balance-loss-weight."""
        return 0.0
