"""Answer a file of prompts."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count, tee
from pathlib import Path
from typing import Any, NamedTuple

from blockzoo.data.prompts import has_empty_prompt, is_answered, question_of, turns_of
from blockzoo.data.readers.text import Located
from blockzoo.data.rows.formats import Chat, Columns, Document, recognise
from blockzoo.data.rows.limits import MAX_ROW
from blockzoo.data.rows.messages import Message
from blockzoo.errors import BlockzooError, located
from blockzoo.files import atomic_write
from blockzoo.generation.generator import Generator
from blockzoo.generation.request import Request, RequestBuilder
from blockzoo.generation.results import Generation

log = logging.getLogger(__name__)

_A_LINE_EACH = 'For a prompt on each line, save it as JSON Lines, with rows such as {"prompt": "..."}.'


class Question(NamedTuple):
    place: str
    asked: str | Chat
    reference: Message | None  # the row's own answer to it
    request: Request


class PromptFile:
    """Rows to answer. They are read first to find any bad row before the slow work, and again to answer them."""

    def __init__(
        self,
        requests: RequestBuilder,
        rows: Callable[[], Iterable[Located]],
        columns: Columns,
        *,
        every_turn: bool = False,
    ) -> None:
        """A row is asked its last question, or with `every_turn` each one that it answers."""
        self._every_turn = every_turn
        self._requests = requests
        self._rows = rows
        self._columns = columns
        self.has_references = False  # some rows come with an answer of their own
        self._has_warned = False
        is_empty = [has_empty_prompt(question.asked) for question in self.questions()]
        self.count = len(is_empty)
        if any(is_empty):
            log.warning("%d of %d rows have an empty prompt.", sum(is_empty), self.count)
        if not self.count:
            raise BlockzooError("The data holds no prompt. Give a file with at least one row.")

    def answers(self, generator: Generator) -> Iterator[tuple[Question, Generation]]:
        """Each question with its answer, in the order of the rows."""
        questions, again = tee(self.questions())
        return zip(questions, generator.answer(question.request for question in again), strict=True)

    def questions(self) -> Iterator[Question]:
        numbers = count()
        raw = self._requests.raw
        for place, row in self._rows():
            with located(place):
                row = self._whole(row, place) if isinstance(row, Document) else row
                known = recognise(row, self._columns, needs_answer=False)
                turns = turns_of(known, raw=raw) if self._every_turn else [(question_of(known, raw=raw), None)]
                self.has_references |= is_answered(known)
                questions = [self._question(place, *turn, next(numbers)) for turn in turns]
            yield from questions

    def _question(self, place: str, asked: str | Chat, reference: Message | None, number: int) -> Question:
        """A reference may spell its calls out in its text, as the answer will."""
        request = self._requests.build(asked, number)
        if reference and "tool_calls" not in reference and request.expected:
            parsed = request.expected._replace(block="possible").message(reference["content"] or "", salt=number)
            reference = parsed if "tool_calls" in parsed else reference
        return Question(place, asked, reference, request)

    def _whole(self, file: Document, place: str) -> Document:
        """A text file is one prompt, which surprises those who wrote one on each line."""
        text = ""
        for piece in file.pieces:
            if len(text := text + piece) > MAX_ROW:
                raise BlockzooError(f"A text file is one prompt, of at most {MAX_ROW:,} characters. {_A_LINE_EACH}")
        if "\n" in text.strip() and not self._has_warned:
            self._has_warned = True
            log.warning("%s has several lines, but a text file counts as one prompt. %s", place, _A_LINE_EACH)
        return Document([text])


@contextmanager
def row_writer(path: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that writes a row. Rows go to a partial file, which is renamed to `path` at the end."""
    partial = path.parent / f"{path.name}.partial"
    for taken in (path, partial):
        if taken.exists():
            raise BlockzooError(f"{taken} exists already. Remove it, or choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with atomic_write(path, partial) as file:

            def write(row: dict[str, Any]) -> None:
                file.write(json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n")
                file.flush()  # so that an interrupted command leaves whole rows

            yield write
    finally:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()
