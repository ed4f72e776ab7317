"""Find where a chat template has written each part of a chat.

Templates do not say so, and searching for a text goes wrong when another message or the template has the same words.
So the chat is rendered a second time, with a numbered mark before and after every part. Marks are made of digits, which
no escaping changes. They stand inside a text's blanks and tags, so templates trim and split it as they do without them.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, Literal, NamedTuple

from blockzoo.data.rows.messages import HELD_RESULT, Message

Kind = Literal["content", "reasoning", "name", "argument"]  # the last two are of a tool call

# Such as <think>, [/THINK] and <channel|>. Templates cut an answer's content at these.
REASONING_TAG = re.compile(r"([<\[][\w/|:]{0,16}(?:think|thought|reason|channel)[\w|]{0,16}[>\]])", re.IGNORECASE)
_THINKING_ENDS = ("</think>", "[/think]", "<channel|>")  # the last is Gemma's. Other tags may be an answer's own markup
_SWITCH = r"<[^<>\s]{1,32}>|/\w{1,16}"  # such as <tool_response> or /no_think, for which templates test a prompt's ends
_OPENING_SWITCH = re.compile(_SWITCH)
_CLOSING_SWITCH = re.compile(rf"(?:{_SWITCH})\Z")
_NUMBER_DIGITS = 8
_PREFIX_STAND_IN = "\ud800"  # half of a character, so no text holds it. It saves compiling a pattern for each chat
_MARK = re.compile(rf"{_PREFIX_STAND_IN}(\d{{{_NUMBER_DIGITS}}})")
_SLACK = 1024  # characters by which the marks may have changed what the template writes between two parts


class Part(NamedTuple):
    """A text in a message."""

    message: int
    kind: Kind
    text: str  # between its marks
    head: str = ""  # what stands before the marks in the same string
    tail: str = ""


class Place(NamedTuple):
    """Where a part is in the rendered chat, in characters."""

    start: int
    end: int
    is_whole: bool  # the template has cut nothing out of it


class MarkedChat:
    """A copy of the messages with a numbered mark before and after each part."""

    def __init__(self, messages: Sequence[Message], text: str, *, marks_names: bool) -> None:
        """`text` is the chat's rendering. Some templates look a call's name up, and so refuse one that has marks."""
        # The prefix comes from a hash, so the text cannot hold it. Its only 9 leads, so no digit beside it extends it.
        digest = hashlib.sha256(text.encode(errors="replace")).digest()
        self._prefix = "9" + "".join(str(byte % 9) for byte in digest[:15])
        self._marks_names = marks_names
        self.parts: list[Part] = []
        self.messages = [self._marked_message(index, message) for index, message in enumerate(messages)]

    def places(self, marked_text: str, text: str) -> dict[int, Place]:
        """The first place of each part that is written, by its number, from renderings with and without the marks."""
        pieces = _MARK.split(marked_text.replace(self._prefix, _PREFIX_STAND_IN))
        offsets: dict[int, int] = {}
        for mark, offset in _offsets(pieces[::2], list(map(int, pieces[1::2])), text):
            offsets.setdefault(mark, offset)
        places = {}
        previous_end = 0
        for number, part in enumerate(self.parts):
            found = sorted(offsets[mark] for mark in (2 * number, 2 * number + 1) if mark in offsets)
            if part.kind == "name" and not self._marks_names and (start := text.find(part.text, previous_end)) >= 0:
                found = [start, start + len(part.text)]
            if found:
                start = found[0]
                previous_end = found[-1]
                places[number] = Place(start, previous_end, _ink(text[start:previous_end]) >= _ink(part.text))
        return places

    def _marked_message(self, index: int, message: Message) -> Message:
        marked = dict(message)
        if HELD_RESULT in message:  # its name is marked too, so a result of only numbers still has a place
            return marked | {HELD_RESULT: self._marked_values(message[HELD_RESULT], index, "content")}
        if message["role"] == "assistant" and (reasoning := message.get("reasoning_content")):
            marked["reasoning_content"] = self._marked(reasoning, index, "reasoning")
        if content := message.get("content"):
            mark = self._marked_answer if message["role"] == "assistant" else self._marked_prompt
            marked["content"] = type(content)(mark(content, index))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._marked_call(call, index) for call in calls]
        return marked

    def _marked_prompt(self, content: str, index: int) -> str:
        start, end = _inside_blanks(content)
        opening = _OPENING_SWITCH.match(content, start)
        closing = _CLOSING_SWITCH.search(content, max(end - 40, 0), end)
        inner = _inside_blanks(content, opening.end() if opening else start, closing.start() if closing else end)
        return self._marked(content, index, "content", inner if inner[0] < inner[1] else None)

    def _marked_answer(self, content: str, index: int) -> str:
        thinking, final = split_reasoning(content)
        pieces = REASONING_TAG.split(thinking)  # texts, with the tags between them
        pieces[::2] = [self._marked(text, index, "reasoning") for text in pieces[::2]]
        return "".join(pieces) + self._marked(final, index, "content")

    def _marked_call(self, call: Mapping[str, Any], index: int) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": self._marked_call(call["function"], index)}
        name = self._marked(call["name"], index, "name")
        arguments = self._marked_values(call["arguments"], index, "argument")
        return {**call, "name": name if self._marks_names else call["name"], "arguments": arguments}

    def _marked_values(self, value: Any, index: int, kind: Kind) -> Any:
        if isinstance(value, Mapping):
            return {key: self._marked_values(item, index, kind) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked_values(item, index, kind) for item in value]
        return self._marked(value, index, kind) if isinstance(value, str) else value

    def _marked(self, string: str, index: int, kind: Kind, between: tuple[int, int] | None = None) -> str:
        start, end = between or _inside_blanks(string)
        if start == end:
            return string
        opening, closing = (f"{self._prefix}{2 * len(self.parts) + side:0{_NUMBER_DIGITS}}" for side in (0, 1))
        self.parts.append(part := Part(index, kind, string[start:end], string[:start], string[end:]))
        return part.head + opening + part.text + closing + part.tail


def split_reasoning(content: str) -> tuple[str, str]:
    """An answer's content, cut after its last reasoning tag. One at the very end must close a think block."""
    tags = list(REASONING_TAG.finditer(content))
    length = len(content.rstrip())
    if tags and tags[-1].end() == length:
        is_opened = len(tags) > 1 and not content[: tags[0].start()].strip()
        if not is_opened or tags[-1][0].lower() not in _THINKING_ENDS:
            tags.pop()
    cut = tags[-1].end() if tags else 0
    return content[:cut], content[cut:]


def _offsets(pieces: list[str], marks: list[int], text: str) -> Iterator[tuple[int, int]]:
    """Yields each mark and its offset in `text`. The marks stand between the pieces, and even ones open a part.

    The pieces usually add up to the text. Where the marks have changed one, it is taken to end where the next starts.
    """
    offset = 0
    for piece, mark, following in zip(pieces, marks, pieces[1:], strict=False):
        reach = offset + len(piece) + len(following) + _SLACK
        is_same = text.startswith(piece, offset)
        offset += len(piece) if is_same else len(commonprefix([piece, text[offset : offset + len(piece)]]))
        found = offset if is_same and mark % 2 else text.find(following, offset, reach)
        if found >= 0 or is_same:
            yield mark, (offset := max(offset, found))


def _inside_blanks(string: str, start: int = 0, end: int | None = None) -> tuple[int, int]:
    """The bounds of `string[start:end]`, less the blanks at its ends."""
    stripped = string[start:end].lstrip()
    start += len(string[start:end]) - len(stripped)
    return start, start + len(stripped.rstrip())


def _ink(text: str) -> int:
    """The count of characters that are not blanks. Templates are free to change the blanks."""
    return sum(map(len, text.split()))
