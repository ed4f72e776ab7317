"""Bring a conversation into one checked form, from OpenAI's, ShareGPT's and Arrow's spellings.

A message then has a `role` and a `content`, which is a string, or None in an answer that has no text. An answer may
also have `tool_calls`, `reasoning_content` and a `weight` of 0 or 1. Other keys are kept for the chat template.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from blockzoo.data.rows.cells import (
    is_absent,
    is_blank,
    objects_in,
    parse_cell,
    plain_keys,
    plain_name,
    text_of,
    to_json,
)
from blockzoo.data.rows.tools import read_calls
from blockzoo.errors import BlockzooError

Message = Mapping[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
HELD_RESULT = "held result"  # a key that no data can have, since it holds a space
_CALLING_ROLES = ("function_call", "tool_call")  # their content is the calls
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "ai", "model", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_SHAREGPT = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_UNSUPPORTED = {
    "preference pairs": {"chosen", "rejected"},
    "images": {"image", "images", "image_url", "input_image", "video", "videos"},
    "audio": {"audio", "audios", "input_audio", "audio_url"},
}
_PAYLOADS = {"source", "data", *_UNSUPPORTED["images"], *_UNSUPPORTED["audio"]}


class ReadMessage(dict[str, Any]):
    """A message, and what is known of it that no template should see."""

    unread: tuple[str, ...] = ()  # keys inside it that are dropped, such as those of its content's parts
    held: Mapping[str, Any] | None = None  # the entry of an earlier message's `tool_responses` that it stands for


class JsonText(str):
    """A tool's result that was given as an object. A template's `tojson` writes it as it is, and not in quotes."""


def read_messages(messages: object) -> list[Message]:
    messages = parse_cell(messages)
    if isinstance(messages, list | tuple):
        messages = [parse_cell(message) for message in messages]
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise BlockzooError('Messages must be a list such as [{"role": "user", "content": "..."}].')
    return [message for given in messages for message in _read_message(given)]


def refuse_unsupported(names: Iterable[str]) -> None:
    for name in names:
        for mode, keys in _UNSUPPORTED.items():
            if name in keys:
                raise BlockzooError(f"{name!r} stands for {mode}, which blockzoo does not support. Keep only the text.")


def _read_message(given: Mapping) -> Iterator[ReadMessage]:
    """Yields the message, and then any tool results that it holds, as Gemma's `tool_responses` does."""
    # In a table every message has every key. Drop the empty ones, since templates test whether a key is present.
    message = {key: value for key, value in plain_keys(given).items() if value is not None}
    for old, new in _SHAREGPT.items():
        if old in message and new not in message:
            message[new] = message.pop(old)
    content = message.pop("content", None)
    message = {key: value for key, value in message.items() if isinstance(value, str) or not is_blank(value)}
    refuse_unsupported(message)
    alias = plain_name(message.get("role"))
    if alias not in _ROLE_OF:
        raise BlockzooError(f"A message has the role {message.get('role')!r}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLE_OF[alias]

    calls = {key: message.pop(key, None) for key in ("tool_calls", "function_call")}
    if alias in _CALLING_ROLES:
        calls[f"{alias} message"] = content
        content = None
    results = message.pop("tool_responses", None)
    reasoning = [text_of(message.pop(key), key) for key in REASONING_KEYS if key in message and role == "assistant"]
    unread: tuple[str, ...] = ()
    if _is_parts(content, role):
        content, thought, unread = _join_parts(content)
        reasoning += [thought] if thought else []
    if role == "assistant" and is_blank(content):
        content = message.pop("refusal", content)

    message |= {"role": role, "content": _content(content, role)}
    of_answer = _one_of("tool_calls", [read_calls(value, key) for key, value in calls.items() if not is_absent(value)])
    of_answer |= _one_of("reasoning_content", reasoning)
    if role != "assistant" and of_answer:
        raise BlockzooError(
            f"A message of the role {role!r} has {min(of_answer)!r}. Move that to an assistant message."
        )
    if role == "assistant" and "weight" in message:
        message["weight"] = _weight(message["weight"])
    read = ReadMessage(message | of_answer)
    read.unread = unread
    yield read
    if not is_absent(results):
        yield from map(_read_result, objects_in(results, "tool_responses", '{"name": ..., "response": ...}'))


def _read_result(entry: Mapping) -> ReadMessage:
    if entry.get("response") is None:
        raise BlockzooError("An entry of 'tool_responses' has no 'response'. Put the tool's result under that key.")
    (result,) = _read_message({"role": "tool", "name": entry.get("name"), "content": entry["response"]})
    result.unread += _other_keys(entry, "name", "response")
    result.held = {"name": entry.get("name"), "response": entry["response"]}
    return result


def _other_keys(mapping: Mapping, *read: str) -> tuple[str, ...]:
    return tuple(str(key) for key, value in mapping.items() if key not in read and not is_blank(value))


def _one_of(key: str, spellings: list[Any]) -> dict[str, Any]:
    """The one value of a field that a message may give under several names. Values that differ are refused."""
    filled = [value for value in spellings if value]
    if any(value != filled[0] for value in filled):
        raise BlockzooError(f"A message gives its {key!r} under two names, and they differ. Keep one.")
    return {key: filled[0]} if filled else {key: ""} if "" in spellings else {}


def _content(content: Any, role: str) -> str | None:
    if role == "tool" and content is not None and not isinstance(content, str):
        return JsonText(to_json(content))
    if role == "assistant" and content is None:
        return None
    return text_of(content, "content")


def _is_parts(content: Any, role: str) -> bool:
    """Whether the content is a list of typed parts. A tool's result may also be a list of its own objects."""
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        return False
    if role != "tool":
        return True
    refuse_unsupported(str(part.get("type")) for part in content if _PAYLOADS.intersection(_other_keys(part)))
    return bool(content) and all(part.get("type") in _TEXT_PARTS and "text" in part for part in content)


def _join_parts(parts: Iterable[Mapping]) -> tuple[str, str, tuple[str, ...]]:
    """The text, the reasoning, and the parts' other keys."""
    texts = list[str]()
    thoughts = list[str]()
    unread = list[str]()
    for part in parts:
        kind = str(part.get("type") or "text")
        refuse_unsupported([kind])
        if kind not in (*_TEXT_PARTS, *REASONING_KEYS):
            raise BlockzooError(
                f"A message's content has a part of the type {kind!r}. Keep text and reasoning there, "
                "put calls in 'tool_calls', and give each result as a message of the role 'tool'."
            )
        key = "text" if part.get(kind) is None else kind
        (thoughts if kind in REASONING_KEYS else texts).append(text_of(part.get(key), "text"))
        unread += _other_keys(part, "type", key)
    return "".join(texts), "".join(thoughts), tuple(unread)


def _weight(value: object) -> int:
    if value not in (0, 1, "0", "1", ""):
        raise BlockzooError(f"An answer has the weight {value!r}. Use 1 to score it, or 0 to leave it out of the loss.")
    return int(value not in (0, "0"))
