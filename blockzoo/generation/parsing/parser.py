"""Split an answer into reasoning, content and calls, as it grows. A whole answer is a stream of one piece."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from blockzoo.generation.answer_text import without_opening
from blockzoo.generation.parsing.calls import Call, CallFormat, Tools, read_calls
from blockzoo.generation.parsing.formats import ReasoningFormat

_ID_LENGTH = 9  # Mistral's templates take no other


class ExpectedAnswer(NamedTuple):
    """What the answer to one prompt may hold."""

    reasoning: ReasoningFormat
    block: Literal["possible", "open", "closed"]  # of reasoning, as the prompt leaves it
    formats: tuple[CallFormat, ...]
    tools: Tools

    @staticmethod
    def block_after(prompt: str, reasoning: ReasoningFormat) -> Literal["possible", "open", "closed"]:
        if prompt.rstrip().endswith(reasoning.opening):
            return "open"
        return "closed" if prompt.rstrip().endswith(reasoning.closing) and not reasoning.channel_marks else "possible"

    def message(self, text: str, salt: object) -> dict[str, Any]:
        """The answer in OpenAI's form, with arguments as objects. The ids of its calls follow from the `salt`."""
        parser = AnswerParser(self)
        reasoning, content = parser.add(text, is_last=True)
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if parser.calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        for index, call in enumerate(parser.calls):
            name = hashlib.sha256(repr((salt, index, call)).encode()).hexdigest()[:_ID_LENGTH]
            message.setdefault("tool_calls", []).append({"id": name, "type": "function", "function": call._asdict()})
        return message


class Parts(NamedTuple):
    reasoning: str
    content: str


class AnswerParser:
    """Text is passed on as soon as it is certain. From a call's opening on, that is only when the answer ends."""

    def __init__(self, expected: ExpectedAnswer) -> None:
        self._expected = expected
        self._format = expected.reasoning
        self._is_reasoning = expected.block == "open"
        self._is_at_start = True  # no content has come yet, but for white space
        self._unread = ""
        self._reasoning = _Trimmed(strips_start=True)
        self._content = _Trimmed(strips_start=self._is_reasoning)
        self.calls: list[Call] = []
        forms = expected.formats if expected.tools else ()
        self._call_marks = [mark for form in forms for mark in form.marks]
        # Content may speak of think tags or hold JSON, so those count only at its start.
        self._marks_anywhere = [mark for form in forms if not form.is_bare for mark in form.marks]
        if self._format.channel_marks:
            self._marks_anywhere += [self._format.opening, *self._format.channel_marks]

    def add(self, text: str, *, is_last: bool = False) -> Parts:
        """The reasoning and the content that this text makes certain."""
        self._unread += text
        while self._read_reasoning(is_last) if self._is_reasoning else self._read_content(is_last):
            pass
        # White space at the content's end is dropped if there are calls.
        keeps_end = not self.calls and (is_last or not self._call_marks) and not (self._is_at_start and not is_last)
        return Parts(self._reasoning.take(keeps_end=False), self._content.take(keeps_end=keeps_end))

    def _read_reasoning(self, is_last: bool) -> bool:
        """Move past the next mark, and say whether there was one."""
        text, mark = self._up_to([self._format.closing], is_last)
        self._reasoning.add(text)
        self._unread = self._unread.removeprefix(mark)
        self._is_reasoning = not mark
        return bool(mark)

    def _read_content(self, is_last: bool) -> bool:
        marks = self._marks_anywhere
        if self._is_at_start:
            first = [self._format.opening, *self._call_marks]
            start = self._unread.lstrip()
            if not is_last and any(mark.startswith(start) for mark in first):
                return False
            marks = [*marks, *(mark for mark in first if start.startswith(mark))]
        text, mark = self._up_to(marks, is_last)
        self._content.add(text)
        self._is_at_start &= not text.strip()
        if mark in self._call_marks:
            return is_last and self._read_calls(mark)
        if mark == self._format.opening:
            self._is_reasoning = True
            self._content.strips_start = True
        self._unread = self._unread.removeprefix(mark)
        return bool(mark)

    def _read_calls(self, mark: str) -> bool:
        """What is no whole call to a tool on offer stays content."""
        calls, end = read_calls(self._expected.formats, self._unread, 0, self._expected.tools)
        if calls:
            self._content.drop_end()
            self._content.strips_start = True
        else:
            self._content.add(mark)
        self.calls += calls
        self._is_at_start = False
        self._unread = self._unread[end or len(mark) :]
        return True

    def _up_to(self, marks: Sequence[str], is_last: bool) -> tuple[str, str]:
        """Take the text before the first mark, and name that. An end that may still become a mark is left unread."""
        certain = len(self._unread if is_last else without_opening(self._unread, marks))
        found = [(self._unread.index(mark), mark) for mark in marks if mark in self._unread]
        end, mark = min([place for place in found if place[0] <= certain], default=(certain, ""))
        text, self._unread = self._unread[:end], self._unread[end:]
        return text, mark


class _Trimmed:
    """Text on its way out. White space at its end waits for what follows."""

    def __init__(self, *, strips_start: bool) -> None:
        self.strips_start = strips_start
        self._has_begun = False
        self._waiting = ""

    def add(self, text: str) -> None:
        self._waiting += text

    def drop_end(self) -> None:
        self._waiting = self._waiting.rstrip()

    def take(self, *, keeps_end: bool) -> str:
        waiting = self._waiting.lstrip() if self.strips_start and not self._has_begun else self._waiting
        text = waiting if keeps_end else waiting.rstrip()
        self._waiting = waiting[len(text) :]
        self._has_begun |= bool(text)
        return text
