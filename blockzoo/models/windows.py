"""Configs of the families in which some layers attend only to a sliding window of earlier tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from blockzoo.errors import BlockzooError
from blockzoo.layers.rope import Rope
from blockzoo.models.config import DecoderConfig

FULL, SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class WindowedConfig(DecoderConfig):
    sliding_window: int | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(window is not None and window < 1 for window in map(self.window_of, range(self.num_hidden_layers))):
            raise BlockzooError(f"'sliding_window' in config.json cannot be {self.sliding_window}. Use 1 or more.")

    def window_of(self, index: int) -> int | None:
        return self.sliding_window if self.is_local(index) else None

    def is_local(self, index: int) -> bool:
        if self.layer_types is None:
            return self.slides(index)
        if len(self.layer_types) < self.num_hidden_layers:
            raise BlockzooError(
                f"'layer_types' in config.json must name all {self.num_hidden_layers} layers. Correct it."
            )
        return self.layer_types[index] == SLIDING

    def slides(self, index: int) -> bool:
        """Whether a layer has a window by the family's own pattern, for a config without `layer_types`."""
        return True


@dataclass(frozen=True, kw_only=True)
class LocalRopeConfig(WindowedConfig):
    """A config whose layers with a window have RoPE settings of their own. `rope` is for the other layers."""

    # The key under which transformers 4 has the theta of each type of layer, and its default.
    thetas: ClassVar[Mapping[str, tuple[str, float]]]

    local_rope: Rope

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_rope(self.local_rope)

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Spells RoPE both ways: transformers 4 knows only the older way, which cannot say all that the newer can."""
        given = config.get("rope_parameters") or {}
        scaling = config.get("rope_scaling") or {}
        is_by_type = isinstance(given, dict) and all(isinstance(value, dict | None) for value in given.values())
        if not (is_by_type and isinstance(scaling, dict)):
            raise BlockzooError(
                f"In config.json, rope_parameters must hold an object for {FULL} and one for {SLIDING}, and "
                "rope_scaling must be an object. Correct them."
            )
        by_type = {
            kind: {"rope_type": "default", "rope_theta": config.get(key, theta)} | _typed(given.get(kind) or {})
            for kind, (key, theta) in cls.thetas.items()
        }
        by_type[FULL] |= _typed(scaling)
        older = super().read_json(config | {"rope_scaling": by_type[FULL]})
        return {cls.thetas[SLIDING][0]: by_type[SLIDING]["rope_theta"]} | older | {"rope_parameters": by_type}

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        local_rope = Rope.from_json({**config, "rope_scaling": config["rope_parameters"][SLIDING]})
        return super().from_json({**config, "local_rope": local_rope})

    def rope_of(self, index: int) -> Rope:
        return self.local_rope if self.is_local(index) else self.rope


def _typed(settings: dict[str, Any]) -> dict[str, Any]:
    return {"rope_type": settings["type"]} | settings if "type" in settings else settings
