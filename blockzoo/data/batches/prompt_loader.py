"""The prompts that a model answers while it trains. Those of step n depend on the data, the seed and n alone."""

import hashlib
import json
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np

from blockzoo.data.chat.omissions import Omissions
from blockzoo.data.prompts import encode_prompt, lead_of, question_of, reference_of
from blockzoo.data.readers.text import Located
from blockzoo.data.rows.formats import Chat, Columns, Document, recognise
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError, located


class TrainingPrompt(NamedTuple):
    place: str
    token_ids: list[int]
    new_tokens: int  # the limit on the length of its answer
    asked: str | Chat  # as the row gives it
    reference: str | None  # the row's own answer
    row: Mapping[str, Any]
    lead: str = ""  # as in a `Request`


class PromptStore(list[TrainingPrompt]):
    """The training prompts. They stay in memory, since a reward function gets their rows as they were read."""

    @classmethod
    def read(
        cls,
        rows: Iterable[Located],
        columns: Columns,
        tokenizer: Tokenizer,
        *,
        raw: bool,
        lengths: range,
        new_tokens: int,
    ) -> "PromptStore":
        """Encodes the prompts whose length is in `lengths`. A prompt and its answer together fit `lengths.stop`."""
        store = cls()
        omissions = Omissions()
        for place, row in rows:
            omissions.start_row(place)
            with located(place):
                record = recognise(row, columns, needs_answer=False)
                if isinstance(record, Document):
                    raise BlockzooError(
                        "This is plain text, and the model is to answer prompts. Give 'prompt' or 'messages'."
                    )
                asked = question_of(record, raw=True)
                ids = encode_prompt(tokenizer, asked, raw=raw)
            assert isinstance(row, Mapping)
            if asked == "" or len(ids) < lengths.start:
                omissions.add("skipped for having no prompt")
            elif len(ids) >= lengths.stop:
                omissions.add(f"skipped as too long for --max-length {lengths.stop}")
            else:
                if (room := lengths.stop - len(ids)) < new_tokens:
                    omissions.add(f"have room for fewer than {new_tokens} new tokens in --max-length {lengths.stop}")
                lead = lead_of(tokenizer, asked, raw=raw)
                store.append(TrainingPrompt(place, ids, min(new_tokens, room), asked, reference_of(record), row, lead))
        if not store:
            raise BlockzooError(
                f"The data has no prompt to answer. {' '.join(omissions.notes()) or 'It holds no rows.'}"
            )
        omissions.log()
        return store

    @property
    def tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self)

    def digest(self, count: int) -> str:
        """A hash of the first `count` prompts, with their rows. Of a value that is no JSON, only its type counts."""
        digest = hashlib.sha256()
        for prompt in self[:count]:
            row = {str(key): prompt.row[key] for key in sorted(prompt.row, key=str)}
            digest.update(json.dumps([prompt.token_ids, row], default=_as_json, skipkeys=True).encode())
        return digest.hexdigest()


class PromptLoader:
    """The `Loader` of on-policy training, which yields prompts. `shape` is that of the batches of their answers."""

    windowed = False

    def __init__(self, store: PromptStore, batch_size: int, seed: int, shape: tuple[int, int]) -> None:
        self.store = store
        self.batch_size = batch_size
        self._seed = seed
        self.shape = shape
        self.row_length = shape[1]

    def steps(self, epochs: float) -> int:
        return math.ceil(epochs * len(self.store) / self.batch_size)

    def batches(
        self, start: int = 0, epochs: float | None = None, own_rows: Container[int] | None = None
    ) -> Iterator[list[TrainingPrompt]]:
        """Yields each step's prompts from step `start` on, for ever. An epoch's last step is filled from the next."""
        orders = (np.random.default_rng([self._seed, epoch]).permutation(len(self.store)) for epoch in count())
        indices = islice(chain.from_iterable(orders), start * self.batch_size, None)
        while True:
            yield [self.store[index] for index in islice(indices, self.batch_size)]


def _as_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__
