"""Normalise a conversation to the list of {"role": ..., "content": ...} messages that chat templates take."""

import ast
import json
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from blockzoo.data.chat_template import Message
from blockzoo.errors import BlockzooError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "ai", "model", "function_call"),
    "tool": ("tool", "function", "observation", "ipython"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_SHAREGPT = {"from": "role", "value": "content"}
_UNSUPPORTED = {
    "preference pairs": {"chosen", "rejected"},
    "images": {"image", "images", "image_url", "input_image", "video", "videos"},
    "audio": {"audio", "audios", "input_audio", "audio_url"},
}


def plain_name(name: object) -> str:
    """Normalises a key, column name or role to lower case with underscores: "Tool Calls" becomes "tool_calls"."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").replace("-", " ").lower().split())


def plain_keys(mapping: Mapping) -> dict[str, Any]:
    result = {plain_name(key): value for key, value in mapping.items()}
    if len(result) < len(mapping):
        raise BlockzooError(f"Two of the keys {list(mapping)} differ only in case or spacing. Keep one.")
    return result


def parse_cell(value: Any) -> Any:
    """Parses a list or an object that a table cell holds as text, in JSON or as pandas prints it.

    An array becomes a list, and any other value is returned unchanged.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value.tolist() if hasattr(value, "tolist") else value


def read_messages(messages: object) -> list[Message]:
    messages = parse_cell(messages)
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise BlockzooError('Messages must be a list such as [{"role": "user", "content": "..."}].')
    return [_normalise_message(message) for message in messages]


def text_of(value: object, key: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):  # not floats: 1.50 would come back as "1.5"
        return str(value)
    if not isinstance(value, str):
        raise BlockzooError(f"{key!r} is {'missing' if value is None else 'a ' + type(value).__name__}. Give a string.")
    return value


def refuse_unsupported(names: Iterable[str]) -> None:
    for name in names:
        for mode, keys in _UNSUPPORTED.items():
            if name in keys:
                raise BlockzooError(
                    f"{name!r} stands for {mode}, which blockzoo does not support. Keep only the text to learn from."
                )


def _normalise_message(given: Mapping) -> Message:
    # In a table every message has every key. Drop the empty ones, since templates test whether 'tool_calls' is present.
    message = {key: value for key, value in plain_keys(given).items() if value is not None and value != []}
    for old, new in _SHAREGPT.items():
        if old in message and new not in message:
            message[new] = message.pop(old)
    refuse_unsupported(message)
    alias = plain_name(message.get("role"))
    if alias not in _ROLE_OF:
        raise BlockzooError(f"A message has the role {message.get('role')!r}. Use one of: {', '.join(_ROLES)}.")
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        refuse_unsupported(str(part.get("type")) for part in content)
        content = "".join(text_of(part.get("text"), "text") for part in content)
    if alias == "function_call" and isinstance(call := parse_cell(content), dict):
        message["tool_calls"], content = [{"type": "function", "function": call}], ""
    return message | {"role": _ROLE_OF[alias], "content": text_of(content, "content")}
