"""Which characters of a whole answer are reasoning, calls and content. Marks count with what they enclose."""

from typing import Literal, get_args

from blockzoo.generation.parsing.parser import AnswerParser, ExpectedAnswer

TextKind = Literal["reasoning", "calls", "content"]
TEXT_KINDS: tuple[TextKind, ...] = get_args(TextKind)


def kinds_of(text: str, expected: ExpectedAnswer | None) -> list[TextKind]:
    """The kind of each character. Only the answer to a chat is parsed, so any other is all content."""
    kinds = _KindParser(expected, text).kinds if expected else []
    last = kinds[-1] if kinds else "content"
    return kinds + [last] * (len(text) - len(kinds))


class _KindParser(AnswerParser):
    """Parses a text, and notes after each step what the step has read."""

    def __init__(self, expected: ExpectedAnswer, text: str) -> None:
        super().__init__(expected)
        self._text = text
        self.kinds: list[TextKind] = []
        self.add(text, is_last=True)

    def _read_reasoning(self, is_last: bool) -> bool:
        goes_on = super()._read_reasoning(is_last)
        self._note("reasoning")
        return goes_on

    def _read_content(self, is_last: bool) -> bool:
        goes_on = super()._read_content(is_last)
        self._note("content", but_last=len(self._format.opening) if self._is_reasoning else 0)
        return goes_on

    def _read_calls(self, mark: str) -> bool:
        self._note("content")
        known = len(self.calls)
        goes_on = super()._read_calls(mark)
        self._note("calls" if len(self.calls) > known else "content")
        return goes_on

    def _note(self, kind: TextKind, but_last: int = 0) -> None:
        """White space alone is of no kind, so it is left to what follows."""
        read = self._text[len(self.kinds) : len(self._text) - len(self._unread) - but_last]
        if read.strip():
            self.kinds += [kind] * len(read)
