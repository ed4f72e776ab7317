"""What a run would train on, for a person to look at. No weights are read."""

import logging
import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from blockzoo.checkpoints.metadata import Source
from blockzoo.data.batches.loader import ExampleUse
from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.objectives.registry import get_objective
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions
from blockzoo.training.batching import open_loader
from blockzoo.training.config import resolve_task

log = logging.getLogger(__name__)


class Token(NamedTuple):
    text: str
    is_answer: bool
    is_masked: bool
    starts_block: bool


class Preview:
    def __init__(self, model: Source, data: Data, options: Keywords) -> None:
        if (name := options[RunOptions].objective) and get_objective(name).is_on_policy:
            raise BlockzooError(
                f"{name} trains on answers that are not written yet. `blockzoo generate --data` shows some."
            )
        task = resolve_task(model, options)
        if options[RunOptions].regenerate:
            log.warning("These are the data's answers. With --regenerate, the model's own will replace them.")
        metadata = task.metadata
        self._tokenizer, self._loader = metadata.tokenizer, open_loader(metadata, data, task.row_builder, task.options)
        self._store, self._builder = self._loader.store, self._loader.store.builder
        self.is_diffusion = metadata.diffusion is not None

    def records(self) -> Iterator[dict[str, list]]:
        for example in self._store:
            mask = self._builder.completion_mask(example)
            yield {"token_ids": example.token_ids.tolist(), "completion_mask": mask.tolist()}

    def tokens(self) -> Iterator[list[Token]]:
        """Each example in the order of the data, with a diffusion model's masks of its first epoch."""
        for index, example in enumerate(self._store):
            segment = self._loader.segment(ExampleUse(0, index), example)
            # Of several canvases at a position, the first is shown.
            shown = segment["canvas"] >= min(segment["canvas"].max(), 1)
            positions, first = np.unique(segment["position"][shown], return_index=True)
            masked = set(positions[segment["corruption_mask"][shown][first]].tolist())
            is_answer, size = self._builder.completion_mask(example), self._builder.grid.block_size
            yield [
                Token(
                    text,
                    is_answer[at],
                    self.is_diffusion and at in masked,
                    self.is_diffusion and at > 0 and at % size == 0,
                )
                for at, text in enumerate(self._tokenizer.decode_each(example.token_ids.tolist()))
            ]

    def summary(self) -> dict[str, Any]:
        lengths, scored = array("i"), 0
        for example in self._store:
            lengths.append(len(example.token_ids))
            scored += self._builder.tokens_in_scope(example)
        shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="higher").tolist()
        loader = self._loader
        rows = sum(1 for _ in loader.rows(0))
        return {
            "examples": len(lengths),
            "tokens": self._store.tokens,
            "scored": scored,
            "shortest": shortest,
            "median": median,
            "high": high,
            "longest": longest,
            "rows": rows,
            "row_length": loader.row_length,
            "fill": sum(self._store.slots) / (rows * loader.row_length),
            "batch_size": loader.batch_size,
            "steps": math.ceil(rows / loader.batch_size),
        }
