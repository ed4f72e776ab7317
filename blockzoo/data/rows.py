"""Recognise a row by its keys."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockzoo.data.template import Message
from blockzoo.errors import BlockzooError, some

_ROLES = ("system", "user", "assistant", "tool")
_UNSUPPORTED = {
    "preference pairs": {"chosen", "rejected"},
    "images": {"image", "images", "image_url", "video", "videos"},
    "audio": {"audio", "audios", "input_audio", "audio_url"},
}


@dataclass(frozen=True)
class Document:
    pieces: Iterable[str]  # a large file is never held whole


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_scored: int = 0  # answers before this message are part of the prompt
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


Row = Document | Completion | Chat


def recognise(row: object) -> Row:
    if isinstance(row, Document):
        return row
    if not isinstance(row, Mapping):
        raise BlockzooError(f'A row must be an object such as {{"text": "..."}}, not {type(row).__name__}.')
    _refuse_unsupported(key for key, value in row.items() if value)
    variables = {"tools": row["tools"]} if row.get("tools") else {}
    if "messages" in row:
        return Chat(read_messages(row["messages"]), variables=variables)
    if "prompt" in row and "completion" in row:
        if isinstance(row["prompt"], list):
            prompt = read_messages(row["prompt"])
            return Chat(prompt + read_messages(row["completion"]), len(prompt), variables)
        return Completion(_string(row, "prompt"), _string(row, "completion"))
    if "text" in row:
        return Document([_string(row, "text")])
    raise BlockzooError(
        f"The row has the keys {some(list(row))}. Give it 'text', or 'prompt' and 'completion', or 'messages'."
    )


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise BlockzooError('Messages must be a list such as [{"role": "user", "content": "..."}].')
    return [_message(message) for message in messages]


def _message(message: Message) -> Message:
    if message.get("role") not in _ROLES:
        raise BlockzooError(f"A message has the role {message.get('role')!r}. Use one of: {', '.join(_ROLES)}.")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        _refuse_unsupported(str(part.get("type")) for part in content)
        return {**message, "content": "".join(_string(part, "text") for part in content)}
    if content is None and message.get("tool_calls"):
        return {**message, "content": ""}
    return {**message, "content": _string(message, "content")}


def _string(row: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := row.get(key), str):
        raise BlockzooError(f"{key!r} must be a string, not {'missing' if value is None else type(value).__name__}.")
    return value


def _refuse_unsupported(names: Iterable[str]) -> None:
    for name in names:
        for mode, keys in _UNSUPPORTED.items():
            if name in keys:
                raise BlockzooError(
                    f"{name!r} stands for {mode}, which blockzoo does not support. Keep only the text to learn from."
                )
