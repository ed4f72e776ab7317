"""What a tool's JSON schema says about its arguments, for formats that do not write them as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_ANNOTATIONS |= {"readOnly", "writeOnly", "discriminator", "nullable"}
_DEFINITIONS = ("$defs", "definitions")
_UNION_DEPTH = 3
_MAX_CHOICES = 64  # that are taken apart further
_MAX_DEPTH = 16  # of references, which may go round in a circle


@dataclass(frozen=True)
class Schema:
    """A part of a tool's parameters. What is not as JSON Schema has it counts as absent."""

    keywords: dict[str, Any]  # with `$ref` and `allOf` merged in, and without annotations
    root: Mapping[str, Any]  # the whole parameters, to which references lead

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> "Schema":
        return cls({}, parameters).part(parameters)

    def part(self, given: Any, depth: int = 0) -> "Schema":
        if not isinstance(given, Mapping):
            return Schema({}, self.root)
        own = {key: value for key, value in given.items() if _is_constraint(key)}
        if given.get("nullable") is True and isinstance(own.get("type"), str):
            own["type"] = [own["type"], "null"]
        others = [*_listed(own.get("allOf")), *filter(None, [self._referred(own.get("$ref"))])]
        if not others or depth == _MAX_DEPTH or (depth and len(others) > 1):
            return Schema(own, self.root)
        merged = {key: value for key, value in own.items() if key not in ("allOf", "$ref")}
        for other in others:
            if (merged := _merged(merged, self.part(other, depth + 1).keywords)) is None:  # type: ignore[assignment]
                return Schema(own, self.root)
        return Schema(merged, self.root)

    @property
    def as_json(self) -> dict[str, Any]:
        return self.keywords | {key: self.root[key] for key in _DEFINITIONS if key in self.root}

    @property
    def properties(self) -> dict[str, "Schema"]:
        given = self.keywords.get("properties")
        return {name: self.part(value) for name, value in given.items()} if isinstance(given, Mapping) else {}

    @property
    def required(self) -> list[Any]:
        return _listed(self.keywords.get("required"))

    @property
    def choices(self) -> list["Schema"]:
        """A schema for each branch of a union, and for each type or constant of a list of them."""
        found = [self]
        for _ in range(_UNION_DEPTH):
            found = [branch for schema in found[:_MAX_CHOICES] for branch in schema._branches()] + found[_MAX_CHOICES:]
        return found

    @property
    def outline(self) -> "Schema":
        """Only its properties, their types, and which are required."""
        types = {name: {k: v for k, v in x.keywords.items() if k == "type"} for name, x in self.properties.items()}
        return Schema.of({"type": "object", "properties": types, "required": [x for x in self.required if x in types]})

    @property
    def constant_text(self) -> str | None:
        return constant if isinstance(constant := self.keywords.get("const"), str) else None

    def is_plain(self, kind: str, *keywords: str) -> bool:
        """Whether it has this type, and asks for nothing besides these keywords."""
        return self.keywords.get("type") == kind and self.keywords.keys() <= {"type", *keywords}

    def _branches(self) -> list["Schema"]:
        own = self.keywords
        if own.keys() in ({"anyOf"}, {"oneOf"}):
            return [self.part(branch) for branch in _listed(*own.values())]
        if isinstance(own.get("enum"), list) and own.keys() <= {"type", "enum"}:
            return [self.part({"const": value}) for value in own["enum"]]
        if isinstance(own.get("type"), list):
            return [self.part({"type": kind} if kind == "null" else own | {"type": kind}) for kind in own["type"]]
        return [self]

    def _referred(self, pointer: Any) -> Any:
        def child(parent: Any, key: str) -> Any:
            return parent.get(key) if isinstance(parent, Mapping) else None

        return reduce(child, pointer.split("/")[1:], self.root) if str(pointer).startswith("#/") else None


def closed(parameters: Mapping[str, Any]) -> Schema:
    """The schema of a call's arguments. It takes no others than those that it lists, unless it says so itself."""
    whole = Schema.of(parameters)
    is_listed = whole.keywords.keys() <= {"type", "properties", "required"} and "properties" in whole.keywords
    return whole.part({"type": "object"} | ({"additionalProperties": False} if is_listed else {}) | whole.keywords)


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any] | None:
    """One schema that asks what both ask, or None if they overlap in a way that only `allOf` can say."""
    merged = first | second
    for key in first.keys() & second.keys():
        ours, theirs = first[key], second[key]
        if key == "required":
            merged[key] = _listed(ours) + _listed(theirs)
        elif key == "properties" and isinstance(ours, dict) and isinstance(theirs, dict) and not ours.keys() & theirs:
            merged[key] = ours | theirs
        elif ours != theirs:
            return None
    return merged


def _is_constraint(key: Any) -> bool:
    return key not in _ANNOTATIONS and key not in _DEFINITIONS and not str(key).startswith("x-")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
