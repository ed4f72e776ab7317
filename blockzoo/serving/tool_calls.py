"""Find tool calls in an answer, as the model's chat template spells them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.rows.formats import Chat, recognise
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.answer_text import without_opening
from blockzoo.serving.protocol import ApiError, Function


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat:
    """Llama 3's format: the whole answer is one JSON object, or several with semicolons between them."""

    _TAG = "<|python_tag|>"

    def content_so_far(self, text: str) -> str:
        """The start of a growing answer that `parse` will give as content, however it goes on."""
        opening = text.lstrip()
        return "" if opening.startswith(("{", self._TAG)) or self._TAG.startswith(opening) else text

    def parse(self, text: str) -> tuple[str, list[Call]]:
        """The content and the calls. What is no whole call stays content."""
        rest = text.strip().removeprefix(self._TAG).lstrip()
        calls = []
        with suppress(ValueError, RecursionError):
            while rest:
                value, end = json.JSONDecoder().raw_decode(rest)
                calls.append(_call(value))
                rest = rest[end:].lstrip("; \n")
            return "" if calls else text, calls
        return text, []


class TaggedCalls(CallFormat):
    """Qwen's format: each call is a JSON object in tags, after any text."""

    _OPENING = "<tool_call>"
    _CLOSING = "</tool_call>"

    def content_so_far(self, text: str) -> str:
        return without_opening(text.partition(self._OPENING)[0], [self._OPENING]).rstrip()

    def parse(self, text: str) -> tuple[str, list[Call]]:
        content = ""
        calls = []
        done = 0
        for opening in re.finditer(rf"{self._OPENING}\s*", text):
            with suppress(ValueError, RecursionError):  # the JSON goes first, since a string in it may hold a tag
                value, end = json.JSONDecoder().raw_decode(text, opening.end())
                if opening.start() >= done and (closing := re.match(rf"\s*({self._CLOSING}|$)", text[end:])):
                    calls.append(_call(value))
                    content += text[done : opening.start()]
                    done = end + closing.end()
        return (content + text[done:]).rstrip() if calls else text, calls


class ForcedCall(CallFormat):
    """A grammar makes the answer one bare call."""

    def content_so_far(self, text: str) -> str:
        return ""


def call_format(tokenizer: Tokenizer) -> CallFormat | None:
    """The format that reads a call back from the template's own rendering of it, if there is one."""
    call = Call("probe", {"x": 1})
    function = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
    asked = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call._asdict()}]}
    row = {
        "messages": [{"role": "user", "content": "Hi"}, asked],
        "tools": [{"type": "function", "function": function}],
    }
    with suppress(BlockzooError):
        chat = recognise(row, {})
        assert isinstance(chat, Chat)
        text = render_chat(tokenizer.require_template(), chat.messages, chat.variables).text
        if call in TaggedCalls().parse(text)[1]:
            return TaggedCalls()
        if json.dumps({"name": call.name, "parameters": call.arguments}) in text:
            return CallFormat()
    return None


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """The JSON schema of a call to one of these functions."""

    def of(number: int, function: Function) -> dict[str, Any]:
        parameters = function.parameters or {"properties": {}}
        if parameters.get("type", "object") != "object":
            raise ApiError(f"The parameters of {function.name} are no object. Give them that type.", param="tools")
        # With an id of their own, references inside the parameters still lead to their own definitions.
        defaults = {"$id": f"urn:function:{number}", "type": "object"}
        arguments = defaults | {"additionalProperties": "properties" not in parameters} | parameters
        properties = {"name": {"const": function.name}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    return {"anyOf": [of(*numbered) for numbered in enumerate(functions)]}


def _call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(name := value.get("name"), str):
        arguments = value.get("arguments", value.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return Call(name, arguments)
    raise ValueError("It is no call.")
