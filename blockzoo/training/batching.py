"""From a checkpoint, some data and the options to examples and batches."""

import logging
import math
from collections.abc import Generator, Iterable, Iterator
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.batch import Batch
from blockzoo.data.batches.loader import Loader
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.encoding import ExampleEncoder
from blockzoo.data.example import Example
from blockzoo.data.readers import Data, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.registry import choose_objective
from blockzoo.options.data import BATCH_GROUPS, BatchOptions, DataOptions, SourceOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 1024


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


def open_loader(metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords) -> Loader:
    examples = read_examples(metadata, data, builder, options)
    return Loader(ExampleStore(builder.parts(examples), builder), options[BatchOptions])


def read_held_out(metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords) -> ExampleStore:
    builder = builder.for_held_out()
    return ExampleStore(read_examples(metadata, data, builder, options, held_out=True), builder)


def hold_out(
    examples: Iterable[Example], builder: RowBuilder, fraction: float | None
) -> tuple[ExampleStore, ExampleStore]:
    """A training store and a held-out one. The split ignores the seed, so that runs can be compared."""
    whole = ExampleStore(examples, builder)
    count = max(round(fraction * len(whole)) if fraction else min(len(whole) // 20, 200), 1)
    if count >= len(whole):
        raise BlockzooError(f"{len(whole)} examples are too few to hold some out. Give more data, or --eval-data.")
    is_held = np.random.default_rng(0).permutation(len(whole)) < count
    log.info("Holding out %d of %d examples for evaluation.", count, len(whole))
    return (
        ExampleStore(builder.parts(compress(whole, ~is_held)), builder),
        ExampleStore(compress(whole, is_held), builder.for_held_out()),
    )


def read_examples(
    metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords, *, held_out: bool = False
) -> Generator[Example, None, None]:
    length, context = max_length(metadata, options[DataOptions]), metadata.config.max_position_embeddings
    metadata.config.require_rope_for(length, "--max-length")
    if length > context:
        log.warning("--max-length %d is past the model's context of %d tokens.", length, context)
    encoder = ExampleEncoder(
        metadata.tokenizer, builder, length, None if held_out else options[BatchOptions].row_length
    )
    source = options[SourceOptions]
    yield from encoder.examples(read_rows(data, source, held_out=held_out), source.column_names)


def max_length(metadata: CheckpointMetadata, options: DataOptions) -> int:
    return options.max_length or min(_DEFAULT_MAX_LENGTH, metadata.config.longest_input)
