"""Turn rows into examples that fit, and count what did not."""

import logging
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np

from blockzoo.data.answer_spans import Span, encode_chat
from blockzoo.data.example import Example
from blockzoo.data.formats import Chat, Columns, Completion, Document, Record, recognise
from blockzoo.data.prompts import is_answered
from blockzoo.data.row_builder import RowBuilder
from blockzoo.data.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError, located

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 30
_OMISSIONS = {
    "empty": "skipped for having no answer or text to score",
    "too_long": "skipped as too long for {limits}",
    "shortened": "cut after an earlier answer to fit {limits}",
}


@dataclass
class ExampleEncoder:
    tokenizer: Tokenizer
    builder: RowBuilder
    max_length: int
    row_length: int | None = None
    rows: int = 0
    omissions: Counter[str] = field(default_factory=Counter)  # rows that were not used whole, by reason
    _closing_tokens: set[int] = field(default_factory=set)  # the tokens that end answers
    _first_at: dict[str, str] = field(default_factory=dict)

    def examples(self, rows: Iterable[tuple[str, object]], columns: Columns) -> Iterator[Example]:
        """The examples that fit. Once the rows end, or the caller stops reading, it logs what was left out."""
        noted_at = time.monotonic()
        try:
            for place, row in rows:
                self.rows += 1
                if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                    log.info("Still reading the data, now at %s.", place)
                    noted_at = time.monotonic()
                with located(place):
                    reason = yield from self._encode(recognise(row, columns))
                if reason:
                    self.omissions[reason] += 1
                    self._first_at.setdefault(reason, place)
        except GeneratorExit:
            pass
        if self.rows == self.omissions["empty"] + self.omissions["too_long"]:
            reasons = " ".join(self._notes()) or "It holds no rows."
            raise BlockzooError(f"The data has nothing to score. {reasons} Give rows with answers that fit, or text.")
        for note in self._notes():
            log.warning(note)
        for token in sorted(self._closing_tokens - set(self.tokenizer.stop_ids)):
            log.warning(
                "Some answers end with %r, which is no stop token, so generation will run on past it. "
                "To stop there, add %d to eos_token_id in generation_config.json.",
                *(self.tokenizer.decode([token]), token),
            )

    def _notes(self) -> list[str]:
        """A sentence for each kind of row that was not used whole."""
        limits = f"--max-length {self.max_length}" + (f" and --row-length {self.row_length}" if self.row_length else "")
        return [
            f"{count} of {self.rows} rows {_OMISSIONS[reason].format(limits=limits)} (first: {self._first_at[reason]})."
            for reason, count in self.omissions.items()
        ]

    def _encode(self, row: Record) -> Generator[Example, None, str | None]:
        """Yields the row's examples. If it was not used whole, it returns the reason, a key of `_OMISSIONS`."""
        if isinstance(row, Document):
            kept = 0
            for chunk in filter(self.builder.scored_count, self._chunks(row)):
                kept += 1
                yield chunk
            return None if kept else "empty"
        ids, answers = self._answers(row)
        whole = Example(np.array(ids, np.int32), tuple(answers))
        if not answers or not self.builder.scored_count(whole):
            return "empty"
        self._closing_tokens.update(ids[end - 1] for _, end in answers)
        for count in range(len(answers), 0, -1):
            if self._fits(example := whole.up_to(count)):
                yield example
                return None if count == len(answers) else "shortened"
        return "too_long"

    def _answers(self, row: Chat | Completion) -> tuple[list[int], list[Span]]:
        if not is_answered(row):
            return [], []
        if isinstance(row, Chat):
            return encode_chat(self.tokenizer, row.messages, row.first_scored, row.variables, self.max_length)
        ids = self.tokenizer.encode(row.prompt + row.completion, add_special_tokens=True)
        ids += self._missing_eos(ids)
        # A token that straddles the end of the prompt belongs to the completion.
        start = len(commonprefix([self.tokenizer.encode(row.prompt, add_special_tokens=True), ids[:-1]]))
        return ids, [(start, len(ids))]

    def _chunks(self, document: Document) -> Iterator[Example]:
        """Text is cut at block edges, so that only the document's last chunk needs fill."""
        room = (self.row_length or np.inf) // self.builder.slots_per_token
        size = int(min(self.max_length, room)) // self.builder.grid.block_size * self.builder.grid.block_size
        if size <= self.builder.grid.offset:
            raise BlockzooError("No block of text fits in an example. Raise --max-length or --row-length.")
        pending: list[int] = []
        for piece in document.pieces:
            if pending or piece.strip():
                pending += self.tokenizer.encode(piece, add_special_tokens=not pending)
            while len(pending) > size:
                yield _text(pending[:size])
                del pending[:size]
        if pending:
            pending += self._missing_eos(pending)
            yield from (_text(pending[start : start + size]) for start in range(0, len(pending), size))

    def _missing_eos(self, ids: list[int]) -> list[int]:
        return [] if ids[-1:] == [self.tokenizer.eos_id] else [self.tokenizer.eos_id]

    def _fits(self, example: Example) -> bool:
        return len(example.token_ids) <= self.max_length and self.builder.slots(example) <= (self.row_length or np.inf)


def _text(ids: list[int]) -> Example:
    return Example(np.array(ids, np.int32), ((0, len(ids)),))
