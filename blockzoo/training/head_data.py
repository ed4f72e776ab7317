"""What --with-head trains its head on: prompts for the tuned model to answer, or else plain text."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from blockzoo.data.prompts import encode_prompt, is_answered, question_of
from blockzoo.data.readers import Data, read_rows
from blockzoo.data.rows.formats import Completion, Document, Record, recognise
from blockzoo.errors import BlockzooError, located
from blockzoo.objectives.training_data import is_stream
from blockzoo.options.data import SourceOptions
from blockzoo.options.training import HeadOptions, RunOptions
from blockzoo.training.config import RunConfig, Task
from blockzoo.training.evaluation.speed_up import prompt_length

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
        self._count = kinds.total()
        self._has_text = (Document, False) in kinds
        # A string with its completion is learned without the chat template, unless the objective has --raw.
        self._raw = bool(getattr(task.objective, "raw", (Completion, True) in kinds))

    def after(self, tuning: RunConfig, tokens: int) -> HeadInputs:
        """By default the head gets as much of the data as the fine-tune has read, in `tokens`."""
        asked = self._options
        store = tuning.data.loader.store
        share = 1.0 if asked.head_data else min(tokens / store.tokens, 1.0)
        wanted = asked.head_rows or min(max(math.ceil(share * self._count), _MIN_ROWS), _MAX_ROWS)
        if self._has_text:  # there is nothing to answer, and a row may be a whole book
            epochs = None if asked.head_steps else asked.head_epochs or _EPOCHS * share
            return HeadInputs(self._data, asdict(self._source) | {"max_steps": asked.head_steps, "epochs": epochs})

        chosen = set(np.random.default_rng(0).permutation(self._count)[:wanted].tolist())
        rows = [pair for number, pair in enumerate(self._rows()) if number in chosen]
        if self._holds_held_out:
            rows = _without_held_out(rows, tuning, raw=self._raw) or rows
        options = {
            "batch_size": max(round(_STEP_TOKENS * len(store) / store.tokens / 2), 1),  # a row holds two examples
            "regenerate": True,
            "raw": self._raw or None,
            "max_new_tokens": tuning.options[RunOptions].max_new_tokens,
            "columns": self._source.columns,
            "max_steps": asked.head_steps,
            "epochs": None if asked.head_steps else asked.head_epochs or _EPOCHS,
        }
        return HeadInputs([row for row, _ in rows], options)

    def _rows(self) -> Iterator[tuple[Any, Record]]:
        for place, row in read_rows(self._data, self._source):
            with located(place):
                record = recognise(row, self._source.column_names, needs_answer=False)
            yield row, record


def _without_held_out(rows: list[tuple[Any, Record]], tuning: RunConfig, *, raw: bool) -> list[tuple[Any, Record]]:
    """Leaves out the rows that the fine-tune split off, on which the head is to be measured."""
    tokenizer = tuning.metadata.tokenizer
    raw = raw or tokenizer.template is None
    held_out = {tuple(example.token_ids[: prompt_length(example)].tolist()) for example in tuning.held_out or ()}
    return [
        (row, record)
        for row, record in rows
        if tuple(encode_prompt(tokenizer, question_of(record, raw=raw), raw=raw)) not in held_out
    ]
