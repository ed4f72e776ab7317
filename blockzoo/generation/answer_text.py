"""An answer's text as it grows, up to a stop string."""

from bisect import bisect_right
from collections.abc import Sequence

from blockzoo.data.tokenizer.tokenizer import TextStream, Tokenizer


class AnswerText:
    def __init__(self, tokenizer: Tokenizer, lead: str, stops: Sequence[str]) -> None:
        self._stream = TextStream(tokenizer)
        self._stops = sorted(stops)
        self._lead = lead
        self._held = 0  # no stop string can start before this place, so the text before it is never searched again
        self.text = ""
        self.has_stopped = False

    def add(self, token_id: int) -> None:
        if new := self._stream.add([token_id]):
            self.text += new.removeprefix(self._lead)
            self._lead = ""
        open_end = self.text[self._held :]
        if found := [open_end.index(stop) for stop in self._stops if stop in open_end]:
            self.text = self.text[: self._held + min(found)]
            self.has_stopped = True
        else:
            self._held += _opening(open_end, self._stops)

    @property
    def certain(self) -> str:
        """The text, less any end that may still become a stop string."""
        return self.text[: self._held]


def without_opening(text: str, marks: Sequence[str]) -> str:
    """The text, less any end that may still become one of the marks."""
    return text[: _opening(text, sorted(marks))]


def _opening(text: str, marks: list[str]) -> int:
    """The first place from which the text is the start of a longer one of the sorted marks, or else its length."""
    for place in range(max(len(text) - max(map(len, marks), default=0) + 1, 0), len(text)):
        index = bisect_right(marks, text[place:])
        if index < len(marks) and marks[index].startswith(text[place:]):
            return place
    return len(text)
