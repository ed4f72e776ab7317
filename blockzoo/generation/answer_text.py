"""An answer's text as it grows, up to a stop string."""

from collections.abc import Sequence

from blockzoo.data.tokenizer.tokenizer import TextStream, Tokenizer


class AnswerText:
    def __init__(self, tokenizer: Tokenizer, lead: str, stops: Sequence[str]) -> None:
        self._stream, self._stops = TextStream(tokenizer), stops
        self._lead = lead
        self.text, self.has_stopped = "", False

    def add(self, token_id: int) -> None:
        known = len(self.text)
        if new := self._stream.add([token_id]):
            self.text += new.removeprefix(self._lead)
            self._lead = ""
        places = (self.text.find(stop, max(known - len(stop) + 1, 0)) for stop in self._stops)
        if found := [place for place in places if place >= 0]:
            self.text, self.has_stopped = self.text[: min(found)], True

    @property
    def certain(self) -> str:
        return without_opening(self.text, self._stops)


def without_opening(text: str, marks: Sequence[str]) -> str:
    """The text, less any end that may still become one of the marks."""
    first = max(len(text) - max(map(len, marks), default=0) + 1, 0)
    openings = [mark[:-1] for mark in marks]
    places = (place for place in range(first, len(text)) if any(x.startswith(text[place:]) for x in openings))
    return text[: next(places, None)]
