"""Tool calls and tool definitions, brought into OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from blockzoo.data.rows.cells import is_blank, objects_in, opens_object, parse_cell
from blockzoo.errors import BlockzooError

Call = dict[str, Any]  # {"type": "function", "function": {"name": ..., "arguments": ...}}, and perhaps an "id"

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def read_calls(value: object, key: str) -> list[Call]:
    """Each call's arguments are an object, text that `parse_cell` turns into one, or raw text such as code."""
    return [_read_call(call, key) for call in objects_in(value, key, _CALL)]


def read_tools(value: object, key: str) -> list[Mapping]:
    return objects_in(value, key, '{"type": "function", "function": {"name": "weather", "parameters": {...}}}')


def as_function(tool: Mapping) -> Mapping:
    """A definition inside OpenAI's wrapper, which ShareGPT and the older `functions` key leave out."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def with_parameters(tool: Any) -> Any:
    """A definition with Anthropic's `input_schema` under OpenAI's name for it."""
    if not isinstance(tool, Mapping) or tool.get("parameters"):
        return tool
    if "function" in tool:
        return {**tool, "function": with_parameters(tool["function"])}
    if "input_schema" not in tool:
        return tool
    return {key: value for key, value in tool.items() if key != "input_schema"} | {"parameters": tool["input_schema"]}


def _read_call(given: Mapping, key: str) -> Call:
    call = {name: value for name, value in given.items() if value is not None}
    function = parse_cell(call.pop("function", None))
    if function is None:
        function = {name: call.pop(name) for name in ("name", *_ARGUMENT_KEYS) if name in call}
        unknown = call.keys() - {"id", "type", "index"}
    elif isinstance(function, Mapping):
        unknown = {name for name, value in function.items() if value is not None} - {"name", *_ARGUMENT_KEYS}
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name.strip():
        raise BlockzooError(f"A call in {key!r} names no function. Write it as {_CALL}.")
    found = [function[spelling] for spelling in _ARGUMENT_KEYS if not is_blank(function.get(spelling))]
    if len(found) > 1 or (unknown and not found):
        raise BlockzooError(f"It is not clear which key holds the arguments of the call to {name!r}. Write {_CALL}.")
    arguments = found[0] if found else {}
    if not isinstance(parsed := parse_cell(arguments), Mapping) and not _is_raw_text(parsed):
        raise BlockzooError(
            f"The arguments of the tool call to {name!r} are not a JSON object: {str(arguments)[:60]!r}. Mend them."
        )
    extras = {spelling: value for spelling, value in function.items() if spelling in unknown}
    return call | {"type": "function", "function": {"name": name, "arguments": arguments, **extras}}


def _is_raw_text(arguments: object) -> bool:
    """Whether the arguments are text that is no JSON, whole or broken. A tool that runs code takes such text."""
    if not isinstance(arguments, str) or opens_object(arguments):
        return False
    try:
        json.loads(arguments)
    except (ValueError, RecursionError):
        return True
    return False
