"""Where a checkpoint comes from, which its model card passes on to every export of it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import yaml

CARD = "README.md"
_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Provenance:
    """Only public names: a local path would mean nothing to others, and may be private."""

    base_model: str | None = None  # the Hub id of the nearest model on the Hub
    licence: tuple[tuple[str, str], ...] = ()  # by the keys of a card's front matter
    datasets: tuple[str, ...] = ()  # the Hub ids of what blockzoo has trained it on

    @classmethod
    def read(cls, folder: Path, hub_id: str | None) -> Self:
        """Reads a card's front matter. In a card that is not blockzoo's, `base_model` is the base's own base."""
        fields: dict[str, Any] = {}
        with suppress(OSError, ValueError, yaml.YAMLError):  # a model needs no card
            fields = huggingface_hub.metadata_load(folder / CARD) or {}
        ours = fields if "blockzoo" in _strings(fields.get("tags")) else {}
        licence = tuple((key, value) for key in _LICENCE_KEYS for value in _strings(fields.get(key))[:1])
        base_model = hub_id or next(iter(_strings(ours.get("base_model"))), None)
        return cls(base_model, licence, _strings(ours.get("datasets")))

    def with_datasets(self, names: tuple[str, ...]) -> Self:
        return replace(self, datasets=tuple(dict.fromkeys((*self.datasets, *names))))

    def front_matter(self, **fields: Any) -> str:
        fields |= {"base_model": self.base_model, **dict(self.licence), "datasets": list(self.datasets)}
        known = {key: value for key, value in fields.items() if value}
        return f"---\n{yaml.safe_dump(known, sort_keys=False, default_flow_style=None)}---\n"


def _strings(value: object) -> tuple[str, ...]:
    return tuple(item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))
