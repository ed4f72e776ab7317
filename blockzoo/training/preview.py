"""What a run would train on: as batches for a custom loop, and as a preview for `blockzoo data`."""

import logging
import math
from array import array
from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.metadata import Source
from blockzoo.data.batches.batch import Batch
from blockzoo.data.batches.loader import ExampleUse
from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.registry import choose_objective, get_objective
from blockzoo.objectives.training_data import open_loader
from blockzoo.options.data import BATCH_GROUPS, DataOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import RunOptions
from blockzoo.training.config import resolve_task

log = logging.getLogger(__name__)


def batches(model: Model, data: Data, *, epochs: float | None = 1, **options: Any) -> Iterator[Batch]:
    """The batches that `train` would use, less the canvases of self-drafting, as dicts of NumPy arrays.

    `epochs=None` never ends. The options are those of `train` for sources, data and batches. All data is read first,
    even if it is streamed.
    """
    keywords = Keywords(options, *BATCH_GROUPS)
    if epochs is not None and not (isinstance(epochs, Real) and 0 < float(epochs) < math.inf):
        raise BlockzooError(f"epochs cannot be {epochs!r}. Use a positive number, or None for no end.")
    metadata = open_checkpoint(model, DiffusionOptions()).with_self_draft(None)  # `loss` scores no draft canvas
    builder = choose_objective(metadata, keywords.flat).row_builder(metadata, keywords[DataOptions].scope)
    return (batch for batch, _ in open_loader(metadata, data, builder, keywords).batches(epochs=epochs))


class Token(NamedTuple):
    text: str
    is_answer: bool
    is_masked: bool
    starts_block: bool


class Preview:
    def __init__(self, model: Source, data: Data, options: Keywords) -> None:
        if name := options[RunOptions].objective:
            get_objective(name).require_fixed_examples()
        task = resolve_task(model, options)
        if options[RunOptions].regenerate:
            log.warning("These are the data's answers. With --regenerate, the model's own will replace them.")
        metadata = task.metadata
        self._tokenizer = metadata.tokenizer
        self._loader = open_loader(metadata, data, task.row_builder, task.options)
        self._store = self._loader.store
        self._builder = self._loader.store.builder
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
            is_answer = self._builder.completion_mask(example)
            size = self._builder.grid.block_size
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
        lengths = array("i")
        scored = 0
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
