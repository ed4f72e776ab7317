"""Between flat keyword arguments and groups of options."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from blockzoo.errors import BlockzooError, suggestion, validated

T = TypeVar("T")
_UNSUPPORTED_MODES = {
    "preference pairs": {"dpo", "orpo", "kto", "preference", "preferences"},
    "multi-token prediction": {"mtp", "multi", "nextn"},
    "images": {"image", "images", "vision", "multimodal"},
    "audio": {"audio", "speech"},
}


class Keywords:
    """Flat keyword arguments, checked against the groups that a function takes."""

    def __init__(self, values: Mapping[str, Any], *groups: type) -> None:
        known = field_names(*groups)
        for name in values.keys() - known:
            refuse_unsupported_mode(name)
            raise BlockzooError(f"Unknown option {name!r}. {suggestion(name, known)}")
        self._groups: dict[type, Any] = {
            group: validated(group, {name: values[name] for name in field_names(group) if name in values}, flag)
            for group in groups
        }

    def __getitem__(self, group: type[T]) -> T:
        return self._groups[group]

    @property
    def flat(self) -> dict[str, Any]:
        return flatten(*self._groups.values())

    def replace(self, **changes: Any) -> "Keywords":
        return Keywords(self.flat | changes, *self._groups)


def flatten(*groups: Any) -> dict[str, Any]:
    """The fields of all the groups, as keyword arguments."""
    return {name: value for group in groups for name, value in dataclasses.asdict(group).items()}


def given(group: Any) -> dict[str, Any]:
    """The fields of a group that the user set, which are those that are not None."""
    return {name: value for name, value in flatten(group).items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_unsupported_mode(name: str) -> None:
    """Raise if an objective or an option asks for a kind of training that blockzoo does not do."""
    words = set(name.lower().replace("-", "_").split("_"))
    for mode, its_words in _UNSUPPORTED_MODES.items():
        if words & its_words:
            raise BlockzooError(
                f"{name!r} asks for {mode}, which blockzoo does not support. "
                "It trains on text and chats; `blockzoo train --help` lists the objectives."
            )


def field_names(*groups: type) -> set[str]:
    return {field.name for group in groups for field in dataclasses.fields(group)}
