"""What --with-head trains its head on: prompts for the tuned model to answer, or else plain text."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockzoo.data.prompts import encode_prompt, is_answered, question_of
from blockzoo.data.readers import Data, read_rows
from blockzoo.data.rows.formats import Completion, Document, Record, recognise
from blockzoo.errors import BlockzooError, located
from blockzoo.objectives.training_data import is_stream, max_length
from blockzoo.options.data import DataOptions, SourceOptions
from blockzoo.options.training import HeadOptions, RunOptions
from blockzoo.training.config import RunConfig, Task
from blockzoo.training.evaluation.speed_up import prompt_length

log = logging.getLogger(__name__)

_MIN_ANSWER = 8  # tokens, with those that close it
_MIN_ROWS = 256
_MAX_ROWS = 20_000
_EPOCHS = 2
_STEP_TOKENS = 256  # in a smaller step, the head's optimizer takes longer than its gradients


class HeadInputs(NamedTuple):
    data: Data
    options: dict[str, Any]  # of the head's run, for its data and its length


class HeadData:
    """The constructor reads all rows once, so that a bad one shows before the fine-tune starts."""

    def __init__(self, task: Task, data: Data, eval_data: Data | None) -> None:
        self._options = task.options[HeadOptions]
        self._data = self._options.head_data or data
        self._source = SourceOptions() if self._options.head_data else task.options[SourceOptions]
        names_split = task.options[RunOptions].eval_split is not None
        self._holds_held_out = eval_data is None and not names_split and not self._options.head_data
        if names_split and eval_data is None and not self._options.head_data:
            self._source = replace(self._source, split=self._source.split or "train")
        if is_stream(self._data, self._source):
            raise BlockzooError("--with-head reads the data again, so it takes no stream. Give files as --head-data.")
        kinds = Counter((type(record), is_answered(record)) for _, record in self._rows())
        if not kinds:
            raise BlockzooError("The head's data holds no row. Give a file with at least one.")
        self._prompts = kinds.total() - kinds[Document, False]
        if self._prompts and kinds[Document, False]:
            log.info("The head learns from the prompts, and leaves out %d rows of plain text.", kinds[Document, False])
        # A string with its completion is learned without the chat template, unless the objective has --raw.
        self._raw = bool(getattr(task.objective, "raw", (Completion, True) in kinds))
        self._tokenizer = task.metadata.tokenizer
        if self._options.head_data and self._prompts:  # the fine-tune checks its own data
            longest = max_length(task.metadata, task.options[DataOptions])
            if min(len(self._prompt_ids(record)) for _, record in self._prompt_rows()) + _MIN_ANSWER > longest:
                raise BlockzooError(f"No prompt of --head-data leaves room for an answer in --max-length {longest}.")

    def after(self, tuning: RunConfig, tokens: int) -> HeadInputs:
        """By default the head gets as much of the data as the fine-tune has read, in `tokens`."""
        asked = self._options
        options: dict[str, Any] = {"max_steps": asked.head_steps, "epochs": None}
        if not asked.head_steps:
            options["epochs"] = asked.head_epochs or _EPOCHS
        if asked.head_data and not self._prompts:
            return HeadInputs(asked.head_data, options)

        store = tuning.data.loader.store
        count = self._prompts or len(store)
        share = 1.0 if asked.head_data else min(tokens / store.tokens, 1.0)
        wanted = asked.head_rows or min(max(math.ceil(share * count), _MIN_ROWS), _MAX_ROWS)
        chosen = set(np.random.default_rng(0).permutation(count)[:wanted].tolist())
        if not self._prompts:  # there is nothing to answer, so it takes the pieces of text that the fine-tune took
            texts = (self._tokenizer.decode(np.asarray(store[number].token_ids).tolist()) for number in sorted(chosen))
            return HeadInputs([{"text": text} for text in texts], options)

        rows = [pair for number, pair in enumerate(self._prompt_rows()) if number in chosen]
        if self._holds_held_out:  # the head is to be measured on the rows that the fine-tune split off
            held_out = {tuple(x.token_ids[: prompt_length(x)].tolist()) for x in tuning.held_out or ()}
            rows = [(row, record) for row, record in rows if self._prompt_ids(record) not in held_out] or rows
        options |= {
            "batch_size": max(round(_STEP_TOKENS * len(store) / store.tokens / 2), 1),  # a row holds two examples
            "regenerate": True,
            "raw": self._raw or None,
            "max_new_tokens": tuning.options[RunOptions].max_new_tokens,
            "columns": self._source.columns,
        }
        return HeadInputs([row for row, _ in rows], options)

    def _prompt_ids(self, record: Record) -> tuple[int, ...]:
        raw = self._raw or self._tokenizer.template is None
        return tuple(encode_prompt(self._tokenizer, question_of(record, raw=raw), raw=raw))

    def _prompt_rows(self) -> Iterator[tuple[Any, Record]]:
        return ((row, record) for row, record in self._rows() if not isinstance(record, Document))

    def _rows(self) -> Iterator[tuple[Any, Record]]:
        for place, row in read_rows(self._data, self._source):
            with located(place):
                record = recognise(row, self._source.column_names, needs_answer=False)
            yield row, record
