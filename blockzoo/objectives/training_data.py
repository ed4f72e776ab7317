"""What an objective gives the training loop to train on, and how data is read into packed examples."""

import logging
from collections.abc import Callable, Generator, Sized
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.batch import Batch
from blockzoo.data.batches.loader import Loader, enough_for
from blockzoo.data.batches.prompt_loader import PromptLoader
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.encoding import ExampleEncoder
from blockzoo.data.example import Example
from blockzoo.data.readers import Data, is_named, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.untrained_tokens import warn_of_untrained_tokens
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions

log = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 1024


class StepBatch(NamedTuple):
    batch: Batch
    tokens: int  # the count of its real tokens
    metrics: dict[str, float]  # of how the batch was made, for the step's log


class TrainingData(Protocol):
    """The source of a run's batches, which its objective supplies."""

    needs_latest_weights: ClassVar[bool]  # a batch cannot be made before the previous step has ended

    @property
    def loader(self) -> Loader | PromptLoader:
        """Orders the data. The loop reads its items ahead, on another thread."""

    def batch(self, item: Any, model: Callable[[], LanguageModel], step: int, steps: int, /) -> StepBatch:
        """Turns one of the loader's items into a step's batch. Every process must call it."""

    def summary(self, steps: int) -> str:
        """Describes the data and the length of the run, for the log."""

    def check_model(self, model: LanguageModel) -> None:
        """Warns if the model cannot learn this data. Every process must call it."""


@dataclass(frozen=True)
class PackedExamples:
    """Training data that is fixed before the run, so the loader's items are whole batches."""

    needs_latest_weights: ClassVar[bool] = False

    loader: Loader
    # LoRA teaches the data's tokens through a frozen output matrix. A draft head learns what its base would write.
    needs_trained_output_rows: bool

    def batch(self, item: tuple[Batch, int], model: Callable[[], LanguageModel], step: int, steps: int) -> StepBatch:
        return StepBatch(*item, metrics={})

    def summary(self, steps: int) -> str:
        store = self.loader.store
        rows, slots = self.loader.shape
        return f"{len(store):,} examples ({store.tokens:,} tokens) for {steps:,} steps, each of {rows} x {slots} slots"

    def check_model(self, model: LanguageModel) -> None:
        if self.needs_trained_output_rows:
            warn_of_untrained_tokens(model, self.loader.store)


def open_loader(
    metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords, *, streams: bool = False
) -> Loader:
    """Reads and encodes the data, for a loader that packs and lays it out. A stream is read only as far as needed."""
    with closing(read_examples(metadata, data, builder, options)) as examples:
        parts = builder.parts(examples)
        if streams and (steps := options[RunOptions].max_steps):
            parts = enough_for(steps, parts, builder, options[BatchOptions])
        return Loader(ExampleStore(parts, builder), options[BatchOptions], windowed=streams)


def read_examples(
    metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords, *, held_out: bool = False
) -> Generator[Example, None, None]:
    length = max_length(metadata, options[DataOptions])
    context = metadata.config.max_position_embeddings
    metadata.config.require_rope_for(length, "--max-length")
    if length > context:
        log.warning("--max-length %d is past the model's context of %d tokens.", length, context)
    encoder = ExampleEncoder(
        metadata.tokenizer, builder, length, None if held_out else options[BatchOptions].row_length
    )
    source = options[SourceOptions]
    yield from encoder.examples(read_rows(data, source, held_out=held_out), source.column_names)


def read_held_out(metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords) -> ExampleStore:
    builder = builder.for_held_out()
    return ExampleStore(read_examples(metadata, data, builder, options, held_out=True), builder)


def hold_out(
    metadata: CheckpointMetadata, data: Data, builder: RowBuilder, options: Keywords
) -> tuple[Loader, ExampleStore]:
    """Splits the data into a loader and held-out examples. The split ignores the seed, so that runs can be compared."""
    if is_stream(data, options[SourceOptions]):
        raise BlockzooError("A stream cannot be split at random. Name held-out data with --eval-data or --eval-split.")
    with closing(read_examples(metadata, data, builder, options)) as examples:
        whole = ExampleStore(examples, builder)
    fraction = options[RunOptions].eval_fraction
    count = max(round(fraction * len(whole)) if fraction else min(len(whole) // 20, 200), 1)
    if count >= len(whole):
        raise BlockzooError(f"{len(whole)} examples are too few to hold some out. Give more data, or --eval-data.")
    is_held = np.random.default_rng(0).permutation(len(whole)) < count
    log.info("Holding out %d of %d examples for evaluation.", count, len(whole))
    store = ExampleStore(builder.parts(compress(whole, ~is_held)), builder)
    return Loader(store, options[BatchOptions]), ExampleStore(compress(whole, is_held), builder.for_held_out())


def is_stream(data: Data, source: SourceOptions) -> bool:
    """Whether the data may have no end, as an iterable without a length may."""
    return source.streaming or not (is_named(data) or isinstance(data, Sized))


def max_length(metadata: CheckpointMetadata, options: DataOptions) -> int:
    return options.max_length or min(_DEFAULT_MAX_LENGTH, metadata.config.longest_input)
