"""How an example becomes slots in a packed row. An objective brings its own subclass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockzoo.contracts.settings import CAUSAL, Grid
from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batches.batch import Segment
from blockzoo.data.chat.spans import Span
from blockzoo.data.example import Example, covered
from blockzoo.options.training import EvalOptions
from blockzoo.options.types import Scope


class HeldOutSegment(NamedTuple):
    segment: Segment
    draws: int = 0  # if its loss is sampled, its canvases are this many draws of each block, one after another


@dataclass(frozen=True, kw_only=True)
class RowBuilder:
    """Lays an example out as slots. This base class keeps the tokens as they are, for next-token prediction."""

    scope: Scope = "completion"

    @property
    def grid(self) -> Grid:
        return CAUSAL

    @property
    def slots_per_token(self) -> int:
        """The most room that a token takes in a row."""
        return 1

    @property
    def examples_per_row(self) -> int:
        """How many copies of the longest example fit into a row of the default length."""
        return 1

    def spans(self, example: Example) -> tuple[Span, ...]:
        """The parts that are in scope: the answers, or under the scope `all` the whole example."""
        return ((0, len(example.token_ids)),) if self.scope == "all" else example.answers

    def completion_mask(self, example: Example) -> np.ndarray:
        return covered(self.spans(example), len(example.token_ids))

    def tokens_in_scope(self, example: Example) -> int:
        """The count of tokens in the spans, less those at the very start, which no output predicts."""
        return sum(max(end - max(start, self.grid.offset), 0) for start, end in self.spans(example))

    def scored_count(self, example: Example) -> int:
        """What the example's held-out loss is divided by. At 0, the example teaches nothing and is skipped."""
        return self.tokens_in_scope(example)

    def slots(self, example: Example) -> int:
        """The room that the example takes in a row."""
        return len(example.token_ids)

    def parts(self, examples: Iterable[Example]) -> Iterator[Example]:
        """The examples as they are trained on. A subclass may split one into several."""
        return iter(examples)

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        """The slots of one training example. All randomness must come from `rng`, so that a run can resume."""
        is_predicted = np.arange(len(example.token_ids)) >= self.grid.offset
        return self.one_stream(example, weights=self.completion_mask(example) & is_predicted)

    def one_stream(self, example: Example, weights: np.ndarray) -> Segment:
        """A clean slot for each token, with these loss weights."""
        position = np.arange(len(example.token_ids))
        return self.segment(example, position, source=position, canvas=np.full_like(position, CLEAN), weights=weights)

    def segment(
        self, example: Example, position: np.ndarray, *, source: np.ndarray, canvas: np.ndarray, weights: np.ndarray
    ) -> Segment:
        """Slots that hold the example's tokens from the positions `source`, none of them masked."""
        return {
            "token_ids": example.token_ids[source],
            "target_ids": example.token_ids[source],
            "position": position,
            "block": position // self.grid.block_size,
            "canvas": canvas,
            "completion_mask": self.completion_mask(example)[source],
            "corruption_mask": np.zeros(len(position), bool),
            "targets_loss_mask": weights.astype(float),
        }

    def for_held_out(self) -> "RowBuilder":
        """The builder for held-out data. The two methods below are called only on that builder."""
        return self

    def held_out_slots(self, options: EvalOptions) -> int:
        """The room that a held-out row needs beyond an example's `slots`. It raises for options that cannot work."""
        return 0

    def lay_out_held_out(
        self, example: Example, options: EvalOptions, row_length: int, rng: np.random.Generator
    ) -> Iterator[HeldOutSegment]:
        """Segments that each fit a row, and whose losses add up to the example's held-out loss."""
        yield HeldOutSegment(self.lay_out(example, rng))
