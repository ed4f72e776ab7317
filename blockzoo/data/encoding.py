"""Turn rows into examples that fit, and count what did not."""

import logging
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from os.path import commonprefix

import numpy as np

from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.chat.omissions import Omissions, lost_parts, unread_message_keys
from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.chat.spans import EncodedChat, encode_chat, is_answer, is_scored
from blockzoo.data.example import Example
from blockzoo.data.prompts import has_empty_prompt, is_answered
from blockzoo.data.rows.formats import Chat, Columns, Completion, Document, Record, recognise
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError, located

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 30
_EMPTY = "skipped for having no answer or text to score"


@dataclass
class ExampleEncoder:
    tokenizer: Tokenizer
    builder: RowBuilder
    max_length: int
    row_length: int | None = None
    _omissions: Omissions = field(default_factory=Omissions)
    _closing_tokens: set[int] = field(default_factory=set)  # the tokens that end a chat's last answer

    def examples(self, rows: Iterable[tuple[str, object]], columns: Columns) -> Iterator[Example]:
        """The examples that fit. Once the rows end, or the caller stops reading, it logs what was left out."""
        noted_at = time.monotonic()
        is_used = False
        with suppress(GeneratorExit):
            for place, row in rows:
                self._omissions.start_row(place)
                if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                    log.info("Still reading the data, now at %s.", place)
                    noted_at = time.monotonic()
                with located(place):
                    for example in self._encode(recognise(row, columns)):
                        is_used = True
                        yield example
        if not is_used:
            reasons = " ".join(self._omissions.notes()) or "It holds no rows."
            raise BlockzooError(f"The data has nothing to score. {reasons} Give rows with answers that fit, or text.")
        self._omissions.log()
        for token in sorted(self._closing_tokens - set(self.tokenizer.stop_ids)):
            log.warning(
                "Some answers end with %r, which is no stop token, so generation will run on past it. "
                "To stop there, add %d to eos_token_id in generation_config.json.",
                *(self.tokenizer.decode([token]), token),
            )

    def _encode(self, record: Record) -> Iterator[Example]:
        self._omissions.add_unread(record.unread)
        if isinstance(record, Document):
            chunks = filter(self.builder.scored_count, self._chunks(record))
            if first := next(chunks, None):
                yield from chain([first], chunks)
            else:
                self._omissions.add(_EMPTY)
        elif not is_answered(record):
            self._omissions.add(_EMPTY)
        else:
            if has_empty_prompt(record.prompt if isinstance(record, Completion) else record):
                self._omissions.add("have an empty prompt, so their answers are learned from nothing")
            yield from self._fitted(self._chat(record) if isinstance(record, Chat) else self._completion(record))

    def _fitted(self, encoded: EncodedChat) -> Iterator[Example]:
        """Yields the example, up to the last answer that fits, if any does."""
        ids, spans, is_cut = encoded
        whole = Example(np.array(ids, np.int32), tuple(spans))
        if not is_cut and not self.builder.scored_count(whole):
            self._omissions.add(_EMPTY)
            return
        fitting = bisect_left(range(len(spans)), True, key=lambda last: not self._fits(whole.up_to(last + 1)))
        limits = f"--max-length {self.max_length}" + (f" and --row-length {self.row_length}" if self.row_length else "")
        if not fitting:
            self._omissions.add(f"skipped as too long for {limits}")
            return
        if is_cut or fitting < len(spans):
            self._omissions.add(f"cut after an earlier answer to fit {limits}")
        yield whole.up_to(fitting)

    def _chat(self, chat: Chat) -> EncodedChat:
        template = self.tokenizer.require_template()
        messages = chat.messages
        omissions = self._omissions
        rendering = render_chat(template, messages, chat.variables)
        encoded = encode_chat(self.tokenizer, rendering, messages, chat.first_scored, self.max_length)
        for lost in lost_parts(template, chat, rendering):
            omissions.add(f"have {lost} that the chat template leaves out")
        last = messages[rendering.last_written() if messages[-1]["role"] == "tool" else -1]
        # Earlier answers may close with a token at which generation must go on, as with gpt-oss's <|end|>.
        if is_scored(last) and encoded.spans and not encoded.is_cut:
            self._closing_tokens.add(encoded.token_ids[-1])
        if any(is_answer(message) and not is_scored(message) for message in messages[chat.first_scored :]):
            omissions.add("have an empty answer, which is skipped")
        elif not is_scored(last):
            omissions.add("end in messages that no scored answer follows, which are left out")
        omissions.add_unread(unread_message_keys(template, chat, rendering))
        self._count_special(part.head + part.text + part.tail for part in rendering.parts)
        return encoded

    def _completion(self, row: Completion) -> EncodedChat:
        self._count_special([self._without_ends(row.prompt + row.completion)])
        ids = self._first_ids(row.prompt + row.completion)
        ids += self._missing_eos(ids)
        # A token that straddles the end of the prompt belongs to the completion.
        start = len(commonprefix([self._first_ids(row.prompt), ids[:-1]]))
        return EncodedChat(ids, [(start, len(ids))], is_cut=False)

    def _first_ids(self, text: str) -> list[int]:
        """The text's ids, or just enough of them to show that it is too long."""
        ids = chain.from_iterable(self.tokenizer.encode_stream([text], add_special_tokens=True))
        return list(islice(ids, self.max_length + 1))

    def _chunks(self, document: Document) -> Iterator[Example]:
        """Cuts a document into examples at block edges, so that only its last chunk needs fill."""
        room = (self.row_length or np.inf) // self.builder.slots_per_token
        size = int(min(self.max_length, room)) // self.builder.grid.block_size * self.builder.grid.block_size
        if size <= self.builder.grid.offset:
            raise BlockzooError("No block of text fits in an example. Raise --max-length or --row-length.")
        pieces = dropwhile(lambda piece: not piece.strip(), self._checked_pieces(document))
        if (first := next(pieces, None)) is None:
            return
        pending: list[int] = []
        for ids in self.tokenizer.encode_stream(chain([first], pieces), add_special_tokens=True):
            pending += ids
            whole = max(len(pending) - 1, 0) // size * size  # a token stays, to show whether the text ends in EOS
            yield from (_text(pending[start : start + size]) for start in range(0, whole, size))
            del pending[:whole]
        pending += self._missing_eos(pending)
        yield from (_text(pending[start : start + size]) for start in range(0, len(pending), size))

    def _checked_pieces(self, document: Document) -> Iterator[str]:
        for piece in document.pieces:
            self._count_special([self._without_ends(piece)])
            yield piece

    def _without_ends(self, text: str) -> str:
        """The text without a leading BOS and a trailing EOS, which plain text may spell out itself."""
        tokens = self.tokenizer.special_tokens
        return text.removeprefix(tokens.get("bos_token", "")).removesuffix(tokens.get("eos_token", ""))

    def _count_special(self, texts: Iterable[str]) -> None:
        if token := next(filter(None, map(self.tokenizer.spelled_special, texts)), None):
            self._omissions.add("spell out a special token, which is encoded as that token and not as text", token)

    def _missing_eos(self, ids: list[int]) -> list[int]:
        return [] if ids[-1:] == [self.tokenizer.eos_id] else [self.tokenizer.eos_id]

    def _fits(self, example: Example) -> bool:
        return len(example.token_ids) <= self.max_length and self.builder.slots(example) <= (self.row_length or np.inf)


def _text(ids: list[int]) -> Example:
    return Example(np.array(ids, np.int32), ((0, len(ids)),))
