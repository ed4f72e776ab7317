"""How each family spells tool calls. One description serves to read calls, to write them and to force them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blockzoo.generation.parsing.arguments import (
    Arguments,
    GemmaArguments,
    JsonArguments,
    KeywordArguments,
    XmlArguments,
)
from blockzoo.generation.parsing.literals import Cursor
from blockzoo.generation.parsing.schemas import Schema
from blockzoo.generation.sampling.lark import Lark

Tools = Mapping[str, Schema]  # the parameters of each function that is on offer, by its name
_ID = "\0"  # in a format's text, it stands for the number or id that the model gives a call


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An opening, calls with separators between them, and a closing. A call is: prefix, name, infix, arguments, suffix.

    Where a field has several spellings, the first is the template's. The reader takes any white space in their place.
    """

    openings: tuple[str, ...]  # with "" among them, the calls are the whole answer
    prefix: str = ""
    infixes: tuple[str, ...]
    arguments: Arguments = field(default_factory=JsonArguments)
    suffix: str = ""
    separator: str | None  # None if an answer has one call at most
    closing: str = ""

    @property
    def is_bare(self) -> bool:
        return "" in self.openings

    @property
    def marks(self) -> tuple[str, ...]:
        """The texts with which calls can start."""
        return tuple(opening or self.prefix[0] for opening in self.openings)

    def read(self, cursor: Cursor, tools: Tools) -> list[Call]:
        """The calls from the opening at the cursor through their closing, which may be missing at the text's end."""
        calls = [self.read_first(cursor, tools)]
        while self.separator is not None:
            ahead = Cursor(cursor.text, cursor.at)
            try:
                ahead.expect(_loosely(self.separator))
                calls.append(self._read_call(ahead, tools))
            except ValueError:
                break
            cursor.at = ahead.at
        if not cursor.is_at_end:
            cursor.expect(r"[;\s]*\Z" if self.is_bare else _loosely(self.closing))
        return calls

    def read_first(self, cursor: Cursor, tools: Tools) -> Call:
        cursor.expect(_loosely(*self.openings))
        return self._read_call(cursor, tools)

    def write(self, calls: Sequence[Call]) -> str:
        texts = (
            self.prefix + x.name + self.infixes[0] + self.arguments.write(x.arguments) + self.suffix for x in calls
        )
        return self.openings[0] + (self.separator or "").join(texts) + self.closing

    def grammar(self, lark: Lark, tools: Tools, *, is_parallel: bool) -> str:
        """What follows an opening."""

        def literal(text: str) -> str:
            return " /[a-zA-Z0-9]{1,9}/ ".join(map(lark.literal, text.split(_ID)))

        call = lark.either(
            f"{lark.either(literal(self.prefix + name + infix) for infix in self.infixes)} "
            f"{self.arguments.grammar(lark, schema)} {literal(self.suffix)}"
            for name, schema in tools.items()
        )
        further = f"({literal(self.separator)} {call})*" if is_parallel and self.separator is not None else ""
        return rf'{call} {further} {literal(self.closing)} "\n"?'

    def _read_call(self, cursor: Cursor, tools: Tools) -> Call:
        names = "|".join(map(re.escape, tools))
        name = cursor.expect(rf"{_loosely(self.prefix)}\s*({names}){_loosely(*self.infixes)}")[1]
        arguments = self.arguments.read(cursor, tools[name])
        cursor.expect(_loosely(self.suffix))
        return Call(name, arguments)


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    """Each call is one JSON object. Models vary its keys, their order and whether the arguments are quoted."""

    prefix: str = '{"name": "'
    infixes: tuple[str, ...] = ('", "arguments": ',)
    suffix: str = "}"

    def _read_call(self, cursor: Cursor, tools: Tools) -> Call:
        call = cursor.json()
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str) or name not in tools:
            raise ValueError("It names no tool.")
        # Any other key may be arguments in the wrong place.
        others = {key: value for key, value in call.items() if key not in ("name", "type", "id") and value is not None}
        arguments = others.pop("arguments" if "arguments" in others else "parameters", {})
        if isinstance(arguments, str):
            arguments = Cursor(arguments).whole(Cursor.json)
        if others or not isinstance(arguments, dict):
            raise ValueError("It has no arguments in their place.")
        return Call(name, arguments)


def read_calls(formats: Sequence[CallFormat], text: str, at: int, tools: Tools) -> tuple[list[Call], int]:
    """The calls that start at this place and where they end, or none."""
    for form in formats:
        with suppress(ValueError, RecursionError):
            return form.read(cursor := Cursor(text, at), tools), cursor.at if not cursor.is_at_end else len(text)
    return [], at


def same_calls(first: Sequence[Call], second: Sequence[Call]) -> bool:
    """Whether the names and arguments are equal as JSON, in any order of the calls. So 2 equals 2.0, and not true."""

    def number(text: str) -> float | int:
        return int(value) if (value := float(text)).is_integer() else value

    def spelled(calls: Sequence[Call]) -> list[str]:
        return sorted(json.dumps(json.loads(json.dumps(call), parse_float=number), sort_keys=True) for call in calls)

    return spelled(first) == spelled(second)


def _loosely(*spellings: str) -> str:
    """A pattern for any of the spellings, with or without white space at their start and in place of their own."""

    def pattern(text: str) -> str:
        return "".join(rf"\s*{re.escape(word)}" for word in text.split()).replace(_ID, r"\w+")

    return f"(?:{'|'.join(map(pattern, sorted(spellings, key=len, reverse=True)))})"


_TAGS: dict[str, Any] = {
    "openings": ("<tool_call>",),
    "separator": "\n</tool_call>\n<tool_call>",
    "closing": "\n</tool_call>",
}
_DEEPSEEK: dict[str, Any] = {"openings": ("<｜tool▁calls▁begin｜>",), "closing": "<｜tool▁calls▁end｜>"}
_PYTHON: dict[str, Any] = {"infixes": ("(",), "arguments": KeywordArguments(), "suffix": ")"}
_JSON_MESSAGE = (" <|constrain|>json<|message|>", " json<|message|>", " code<|message|>", "<|message|>")

# The formats that the models of one template may write. The first family that reads a template's own call is taken.
FAMILIES: dict[str, tuple[CallFormat, ...]] = {
    "Hermes": (JsonCalls(prefix='\n{"name": "', **_TAGS),),
    "Qwen3-Coder": (
        CallFormat(prefix="\n<function=", infixes=(">\n",), arguments=XmlArguments(), suffix="</function>", **_TAGS),
    ),
    "Mistral": (
        CallFormat(openings=("[TOOL_CALLS]",), infixes=("[ARGS]", f"[CALL_ID]{_ID}[ARGS]"), separator="[TOOL_CALLS]"),
    ),
    "Mistral Nemo": (JsonCalls(openings=("[TOOL_CALLS][", "[TOOL_CALLS] ["), separator=", ", closing="]"),),
    "gpt-oss": (
        CallFormat(
            openings=(" to=functions.",),
            infixes=tuple(f"<|channel|>commentary{ending}" for ending in _JSON_MESSAGE),
            separator=None,
            closing="<|call|>",
        ),
        CallFormat(
            openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
            infixes=_JSON_MESSAGE,
            separator=None,
            closing="<|call|>",
        ),
    ),
    "DeepSeek-V3": (
        CallFormat(
            prefix="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            infixes=("\n```json\n",),
            suffix="\n```<｜tool▁call▁end｜>",
            separator="\n",
            **_DEEPSEEK,
        ),
    ),
    "DeepSeek-V3.1": (
        CallFormat(
            prefix="<｜tool▁call▁begin｜>",
            infixes=("<｜tool▁sep｜>",),
            suffix="<｜tool▁call▁end｜>",
            separator="",
            **_DEEPSEEK,
        ),
    ),
    "Kimi K2": (
        CallFormat(
            openings=("<|tool_calls_section_begin|>",),
            prefix="<|tool_call_begin|>functions.",
            infixes=(f":{_ID}<|tool_call_argument_begin|>",),
            suffix="<|tool_call_end|>",
            separator="",
            closing="<|tool_calls_section_end|>",
        ),
    ),
    "Gemma 4": (
        CallFormat(
            openings=("<|tool_call>",),
            prefix="call:",
            infixes=("{",),
            arguments=GemmaArguments(),
            suffix="}",
            separator="<tool_call|><|tool_call>",
            closing="<tool_call|>",
        ),
    ),
    "OLMo 3": (CallFormat(openings=("<function_calls>",), separator="\n", closing="</function_calls>", **_PYTHON),),
    "LFM2": (CallFormat(openings=("<|tool_call_start|>[",), separator=", ", closing="]<|tool_call_end|>", **_PYTHON),),
    "Nemotron Nano 2": (JsonCalls(openings=("<TOOLCALL>[",), separator=", ", closing="]</TOOLCALL>"),),
    "Phi-4": (
        JsonCalls(openings=("<|tool_call|>[",), separator=", ", closing="]<|/tool_call|>"),
        JsonCalls(openings=("functools[",), separator=", ", closing="]"),
    ),
    "Llama 3": (
        JsonCalls(openings=("", "<|python_tag|>"), infixes=('", "parameters": ', '", "arguments": '), separator="; "),
    ),
}
