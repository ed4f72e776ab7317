"""How an example becomes slots in a packed row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.data.answer_spans import Span
from blockzoo.data.example import Example, covered
from blockzoo.options.types import Scope, Weighting

TOKENS_PER_CANVAS = 3  # an example gets a draft canvas for every so many of its tokens, which bounds a row's count


@dataclass(frozen=True, kw_only=True)
class RowBuilder:
    diffusion: DiffusionSettings | None
    scope: Scope = "completion"
    weighting: Weighting = "uniform"
    min_noise: float = 0.001
    drafts: bool = False  # it trains a draft head

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.diffusion)

    @property
    def has_canvases(self) -> bool:
        return self.diffusion is not None and self.diffusion.context == "clean"

    def spans(self, example: Example) -> tuple[Span, ...]:
        """The answers, which may be corrupted and scored. Under the scope `all`, the whole example is one."""
        return ((0, len(example.token_ids)),) if self.scope == "all" else example.answers

    def completion_mask(self, example: Example) -> np.ndarray:
        return covered(self.spans(example), len(example.token_ids))

    def tokens_in_scope(self, example: Example) -> int:
        """Real ones. Those that stand before the read offset have no output to be read from."""
        return sum(max(end - max(start, self.grid.offset), 0) for start, end in self.spans(example))

    def scored_tokens(self, example: Example) -> int:
        """The tokens in scope, or for a draft head, the count of canvases."""
        if self.drafts:
            return min(len(self.draft_starts(example)), len(example.token_ids) // TOKENS_PER_CANVAS)
        return self.tokens_in_scope(example)

    def draft_starts(self, example: Example) -> np.ndarray:
        """The positions where a draft canvas can start: it needs a token to follow, and one to draft."""
        return np.concatenate([np.arange(max(start, 1), end - 1) for start, end in self.spans(example)])

    def slots(self, example: Example) -> int:
        """The room that the example takes in a row."""
        size = self.grid.block_size
        canvases = sum((end - 1) // size - start // size + 1 for start, end in self.spans(example))
        return len(example.token_ids) + (canvases * size if self.has_canvases else 0)

    def parts(self, examples: Iterable[Example]) -> Iterator[Example]:
        """In a single noisy stream, an answer would see a prompt that starts in its last block. End it there."""
        if self.has_canvases or self.scope == "all":
            yield from examples
            return
        for example in examples:
            first = repeated = 0
            for count, (_, end) in enumerate(example.answers, 1):
                if end % self.grid.block_size or count == len(example.answers):
                    yield Example(example.token_ids[:end], example.answers[first:count], repeated)
                    first, repeated = count, end
