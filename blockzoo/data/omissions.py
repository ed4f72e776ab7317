"""Count what rows hold and the tokens do not, so that nothing is left out in silence."""

import logging
from collections import Counter
from collections.abc import Iterable

from blockzoo.data.chat_template import ChatTemplate
from blockzoo.data.formats import Chat
from blockzoo.data.rendering import Rendering
from blockzoo.errors import some

log = logging.getLogger(__name__)

_CHECKED_KEYS = {"role", "content", "reasoning_content", "tool_calls", "weight", "tool_call_id"}
_CONTENT_OF = {
    "system": "system text",
    "user": "user text",
    "assistant": "an answer's text",
    "tool": "a tool's result",
}
_MOST_KEYS = 1000  # rows may have a new key each


class Omissions:
    """The rows that were not used whole, by reason."""

    def __init__(self) -> None:
        self._rows, self._place = 0, ""
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._in_this_row: set[str] = set()
        self._unread: Counter[str] = Counter()

    def start_row(self, place: str) -> None:
        self._rows, self._place = self._rows + 1, place
        self._in_this_row.clear()

    def add(self, reason: str, example: str = "") -> None:
        """`reason` goes on from "2 of 9 rows"."""
        if reason not in self._in_this_row:
            self._in_this_row.add(reason)
            self._counts[reason] += 1
            self._first.setdefault(reason, f"{example} in {self._place}" if example else self._place)

    def add_unread(self, keys: Iterable[str]) -> None:
        self._unread.update(key for key in keys if key in self._unread or len(self._unread) < _MOST_KEYS)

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


def unread_message_keys(template: ChatTemplate, chat: Chat) -> list[str]:
    """Keys of the messages that the template never mentions. A result's `name` only repeats that of its call."""
    keys = (key for message in chat.messages for key in message if (key, message["role"]) != ("name", "tool"))
    return [
        key for key in dict.fromkeys(keys) if key not in _CHECKED_KEYS and key not in template.names(chat.variables)
    ]
