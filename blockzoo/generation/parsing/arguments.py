"""The ways in which a call spells its arguments. Each reads them, writes them, and gives their grammar.

A grammar keeps to the template's own spelling where it can. For a value with further constraints, such as a range, it
asks for JSON, which llguidance enforces in full, and which the readers here take too.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from blockzoo.generation.parsing.literals import GEMMA_QUOTE, Cursor, value_or_text
from blockzoo.generation.parsing.schemas import Schema
from blockzoo.generation.sampling.grammar import SchemaError
from blockzoo.generation.sampling.lark import Lark, quoted

_OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")
_TEXT_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
_PYTHON_CONSTANTS = {"boolean": '"True" | "False"', "null": '"None"'}
_NATIVE_DEPTH = 4  # deeper values are JSON, which also ends a schema that refers to itself


class Arguments(Protocol):
    def read(self, cursor: Cursor, schema: Schema) -> dict[str, Any]: ...
    def write(self, arguments: Mapping[str, Any]) -> str: ...
    def grammar(self, lark: Lark, schema: Schema) -> str: ...


class JsonArguments:
    """{"city": "Oslo"}"""

    def read(self, cursor: Cursor, schema: Schema) -> dict[str, Any]:
        if not isinstance(arguments := cursor.json(), dict):
            raise ValueError("The arguments are no object.")
        return arguments

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _json(arguments)

    def grammar(self, lark: Lark, schema: Schema) -> str:
        return lark.json(schema.as_json)


@dataclass(frozen=True)
class KeywordArguments:
    """city="Oslo", days=2 as in Python. The brackets around them belong to the call."""

    assignment: str = "="
    separator: str = ", "
    closing: str = ")"

    def read(self, cursor: Cursor, schema: Schema) -> dict[str, Any]:
        return cursor.pairs(self.assignment, self.closing)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(key + self.assignment + _json(value) for key, value in arguments.items())

    def grammar(self, lark: Lark, schema: Schema, depth: int = 0) -> str:
        def pair(key: str, value: Schema) -> str:
            return f"{key} {quoted(self.assignment)} {lark.either(self._value(lark, x, depth) for x in value.choices)}"

        return _properties(lark, self._ordered(schema), pair, quoted(self.separator))

    def _ordered(self, schema: Schema) -> Schema:
        return schema

    def _value(self, lark: Lark, schema: Schema, depth: int) -> str:
        if schema.is_plain("string"):
            return f"{_json_or_constant(lark, schema)} | " + r"/'([^'\\\n]|\\[\\'nrt])*'/"
        if (text := schema.constant_text) and text.isalnum():
            return f"{_json_or_constant(lark, schema)} | {quoted(repr(text))}"
        return _json_or_constant(lark, schema)


@dataclass(frozen=True)
class GemmaArguments(KeywordArguments):
    """city:<|"|>Oslo<|"|>,days:2 with the keys in order of the alphabet."""

    assignment: str = ":"
    separator: str = ","
    closing: str = "}"

    def _ordered(self, schema: Schema) -> Schema:
        if not schema.properties:
            return schema
        properties = sorted(schema.keywords["properties"].items(), key=lambda item: item[0].lower())
        return schema.part(schema.keywords | {"properties": dict(properties)})

    def _value(self, lark: Lark, schema: Schema, depth: int) -> str:
        quote = lark.literal(GEMMA_QUOTE)
        is_free = not schema.keywords
        if schema.is_plain("string") or is_free:
            return f"{quote} {lark.until(GEMMA_QUOTE)}" + f" | {lark.json({})}" * is_free
        if (text := schema.constant_text) is not None and GEMMA_QUOTE not in text:
            return f"{quote} {quoted(text)} {quote}"
        if depth < _NATIVE_DEPTH and schema.is_plain("object", *_OBJECT_KEYWORDS):
            return f'"{{" {self.grammar(lark, schema, depth + 1)} "}}"'
        if depth < _NATIVE_DEPTH and schema.is_plain("array", "items"):
            choices = schema.part(schema.keywords.get("items")).choices
            item = lark.either(self._value(lark, choice, depth + 1) for choice in choices)
            return f'"[" ({item} ("," {item})*)? "]"'
        return _json_or_constant(lark, schema)


class XmlArguments:
    """<parameter=city>, the value and </parameter>, on a line each. Only the schema tells the text "2" from a 2."""

    _CLOSING = "\n</parameter>"

    def read(self, cursor: Cursor, schema: Schema) -> dict[str, Any]:
        properties = schema.properties
        arguments = {}
        while found := cursor.take(
            r"(?s)\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*<(parameter=|/function>))"
        ):
            arguments[found[1]] = self._typed(found[2], properties.get(found[1], schema.part({})).choices)
        return arguments

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
        return "".join(f"<parameter={key}>\n{text}{self._CLOSING}\n" for key, text in texts.items())

    def grammar(self, lark: Lark, schema: Schema) -> str:
        def pair(key: str, value: Schema) -> str:
            return rf'"<parameter=" {key} ">\n" {self._value(lark, value.choices)} "\n"'

        return _properties(lark, schema, pair, "")

    def _value(self, lark: Lark, choices: list[Schema]) -> str:
        """A value with its closing tag."""
        if any(choice.is_plain("string", "format") or not choice.keywords for choice in choices):
            return lark.until(self._CLOSING)
        closing = quoted(self._CLOSING)
        return lark.either(
            lark.matching(_text_patterns(x), self._CLOSING)
            if x.is_plain("string", *_TEXT_KEYWORDS)
            else f"({quoted(x.constant_text) if x.constant_text is not None else _json_or_constant(lark, x)}) {closing}"
            for x in choices
        )

    def _typed(self, text: str, choices: list[Schema]) -> Any:
        """The text itself, unless it spells a value of another type that the schema allows."""
        if any(choice.constant_text == text for choice in choices):
            return text
        value = value_or_text(text)
        takes_text = any(x.keywords.get("type") == "string" or x.constant_text is not None for x in choices)
        is_other = not isinstance(value, str) and (not takes_text or any(_is_of(x, value) for x in choices))
        return value if is_other else text


def _is_of(schema: Schema, value: Any) -> bool:
    """Whether the value is the schema's constant, or has its type."""
    kinds = {bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object"}
    is_constant = "const" in schema.keywords and schema.keywords["const"] == value
    return is_constant or schema.keywords.get("type") in kinds.get(type(value), "null").split()


def _text_patterns(schema: Schema) -> list[str]:
    """Regular expressions that all of a bare string must match. `format` only describes it, as in JSON Schema."""
    own = schema.keywords
    patterns = [f"(?s:.{{{own.get('minLength', 0)},{own.get('maxLength', '')}}})"]
    if isinstance(pattern := own.get("pattern"), str):  # it may match anywhere, unless it has anchors
        before, inner, after = re.fullmatch(r"(?s)(\^?)(.*?)((?<!\\)\$|)", pattern).groups()  # type: ignore[union-attr]
        patterns.append("(?s:.*)" * (not before) + f"(?:{inner})" + "(?s:.*)" * (not after))
    return patterns


def _properties(lark: Lark, schema: Schema, pair: Callable[[str, Schema], str], separator: str) -> str:
    """The grammar of an object's properties in their order. `pair(key, schema)` gives that of one."""
    if not schema.is_plain("object", *_OBJECT_KEYWORDS) or not set(schema.required) <= schema.properties.keys():
        raise SchemaError(
            "This model writes a call's arguments one by one, so a tool's parameters must be an object that lists its "
            "properties. Move any other constraint into one of them."
        )
    if not schema.properties and (others := schema.keywords.get("additionalProperties", True)) is not False:
        free = lark.rule(pair(r"/[\w-]+/", schema.part(others)))
        return f"({free} ({separator} {free})*)?"
    # From the last property back: what may come if one was written before it, and what if none was.
    later = first = '""'
    for key, value in reversed(schema.properties.items()):
        own = lark.rule(pair(quoted(key), value))
        if key in schema.required:
            first, later = lark.rule(f"{own} {later}"), lark.rule(f"{separator} {own} {later}")
        else:
            first, later = lark.either([f"{own} {later}", first]), lark.rule(f"({separator} {own})? {later}")
    return first


def _json_or_constant(lark: Lark, schema: Schema) -> str:
    """JSON, or for a boolean or null also the word that Python prints."""
    words = [words for kind, words in _PYTHON_CONSTANTS.items() if schema.is_plain(kind)]
    return " | ".join([lark.json(schema.as_json), *words])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
