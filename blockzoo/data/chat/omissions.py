"""Count what rows hold and the tokens do not, so that nothing is left out in silence."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from blockzoo.data.chat.rendering import Rendering
from blockzoo.data.chat.template import ChatTemplate
from blockzoo.data.rows.formats import Chat
from blockzoo.data.rows.messages import Message, ReadMessage
from blockzoo.errors import some

log = logging.getLogger(__name__)

_CHECKED_KEYS = {"role", "content", "tool_calls", "weight", "tool_call_id"}
_CHECKED_KEYS_OF = {"assistant": {"reasoning_content"}, "tool": {"name"}}  # a result's name only repeats its call's
_CALL_KEYS = {"id", "type", "index", "function", "name", "arguments"}
_CONTENT_OF = {
    "system": "system text",
    "user": "user text",
    "assistant": "an answer's text",
    "tool": "a tool's result",
}
_MAX_KEYS = 1000  # rows may have a new key each
_MAX_SEARCHES = 16  # for the keys of one chat; each may take a rendering


class Omissions:
    """The rows that were not used whole, by reason."""

    def __init__(self) -> None:
        self._rows = 0
        self._place = ""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._in_this_row: set[str] = set()
        self._unread: Counter[str] = Counter()

    def start_row(self, place: str) -> None:
        self._rows += 1
        self._place = place
        self._in_this_row.clear()

    def add(self, reason: str, example: str = "") -> None:
        """Counts the current row under `reason`, which continues a sentence that starts "2 of 9 rows"."""
        if reason not in self._in_this_row:
            self._in_this_row.add(reason)
            self._counts[reason] += 1
            self._first.setdefault(reason, f"{example} in {self._place}" if example else self._place)

    def add_unread(self, keys: Iterable[str]) -> None:
        self._unread.update(key for key in dict.fromkeys(keys) if key in self._unread or len(self._unread) < _MAX_KEYS)

    def notes(self) -> list[str]:
        return [
            f"{count} of {self._rows} rows {reason} (first: {self._first[reason]})."
            for reason, count in self._counts.items()
        ]

    def log(self) -> None:
        for note in self.notes():
            log.warning(note)
        if self._unread:  # most such keys are ids and labels, so this is no warning
            keys = [f"{key!r} ({count} of {self._rows} rows)" for key, count in self._unread.most_common()]
            log.info("Keys that are not read: %s.", some(keys, 20))


def lost_parts(template: ChatTemplate, chat: Chat, rendering: Rendering) -> list[str]:
    """What the chat holds and its rendering does not, as a phrase for each kind."""
    kinds = {"reasoning": "reasoning", "name": "a tool call", "argument": "a tool call"}
    parts = (kinds.get(part.kind) or _CONTENT_OF[chat.messages[part.message]["role"]] for part in rendering.lost())
    unread = (repr(name) for name in chat.variables if name not in template.names(chat.variables))
    return list(dict.fromkeys([*parts, *unread]))


def unread_message_keys(template: ChatTemplate, chat: Chat, rendering: Rendering) -> list[str]:
    """Keys in the messages, and in their calls, that make no difference to the text."""
    unread = [key for message in chat.messages if isinstance(message, ReadMessage) for key in message.unread]
    removals = {}
    for message in chat.messages:
        role = message["role"]
        for key in message.keys() - _CHECKED_KEYS - _CHECKED_KEYS_OF.get(role, set()):
            removals[key, role] = partial(_without_key, key, role)
        for call in message.get("tool_calls", ()):
            for key in {*call, *call["function"]} - _CALL_KEYS:
                removals[str(key), "call"] = partial(_without_call_key, key)
    # A template may mention a key for another purpose, as with a tool's `name`. So the chat is rendered without it.
    # It may also write a whole call as JSON, and so a key that it never mentions.
    names = template.names(chat.variables)
    for number, ((key, _), removal) in enumerate(sorted(removals.items())):
        may_be_read = key in names or (number < _MAX_SEARCHES and f'"{key}"' in rendering.text)
        if not may_be_read or not rendering.is_changed_by(removal):
            unread.append(key)
    return unread


def _without_key(key: str, role: str, message: Message) -> Message:
    return {name: value for name, value in message.items() if (name, message["role"]) != (key, role)}


def _without_call_key(key: str, message: Message) -> Message:
    def without(call: Mapping[str, Any]) -> dict[str, Any]:
        return {name: without(value) if name == "function" else value for name, value in call.items() if name != key}

    return {**message, "tool_calls": list(map(without, message["tool_calls"]))} if "tool_calls" in message else message
