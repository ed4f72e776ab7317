"""Block diffusion: mask some tokens of each block, and predict them from the rest of it and from earlier blocks."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from blockzoo.checkpoints.diffusion import convert_in_place, resolve_diffusion
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.data.batches.batch import Segment
from blockzoo.data.batches.canvases import Blocks, canvas_blocks, corrupted, with_canvases
from blockzoo.data.batches.noise import NoiseSchedule, all_noise, draw_noise
from blockzoo.data.batches.row_builder import HeldOutSegment, RowBuilder
from blockzoo.data.example import Example, covered
from blockzoo.errors import BlockzooError
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Objective
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import EvalOptions
from blockzoo.options.types import Scope, Weighting

_MAX_EXACT_BLOCK = 8


@dataclass(frozen=True, kw_only=True)
class BlockDiffusion(Objective):
    name = "block_diffusion"
    held_out_is_bound = True
    needs_mask_token = True

    loss_weighting: Weighting = "uniform"
    min_noise: float = 0.001
    noise: str | None = None

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        return metadata.is_diffusion

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        if self.noise and self.loss_weighting != BlockDiffusion.loss_weighting:
            raise BlockzooError("--noise and --loss-weighting both say how masks are drawn. Give one of them.")
        if self.noise not in (None, "complementary") and self.min_noise != BlockDiffusion.min_noise:
            raise BlockzooError("--min-noise is for the built-in schedules. Leave it out.")
        return resolve_diffusion(metadata, options)

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        assert metadata.diffusion
        return self.rows_for(metadata.diffusion, scope)

    def rows_for(self, settings: DiffusionSettings, scope: Scope = "completion") -> "DiffusionRows":
        noise = NoiseSchedule(self.noise, self.loss_weighting, self.min_noise, settings.block_size)
        if noise.canvases > 1 and settings.context == "noisy":
            raise BlockzooError(
                f"--noise {self.noise} needs several canvases, and --context noisy has none. Give one of them."
            )
        return (CanvasRows if settings.context == "clean" else NoisyRows)(scope=scope, settings=settings, noise=noise)

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        convert_in_place(model, CheckpointMetadata.of(model))  # a fresh mask token gets its row before LoRA copies it
        super().prepare_model(model, options)


@dataclass(frozen=True, kw_only=True)
class DiffusionRows(RowBuilder):
    settings: DiffusionSettings
    noise: NoiseSchedule

    @cached_property
    def grid(self) -> Grid:
        return grid_of(self.settings)

    def for_held_out(self) -> "CanvasRows":
        """Rows for the held-out bound. They have clean context, as in sampling, however the model was trained."""
        settings = dataclasses.replace(self.settings, context="clean")
        return CanvasRows(scope=self.scope, settings=settings, noise=dataclasses.replace(self.noise, name=None))


class CanvasRows(DiffusionRows):
    """Clean context: the example's tokens as they are, and then a canvas for each block that is scored."""

    @property
    def slots_per_token(self) -> int:
        return 1 + self.noise.canvases

    def slots(self, example: Example) -> int:
        size = self.grid.block_size
        canvases = sum((end - 1) // size - start // size + 1 for start, end in self.spans(example))
        return len(example.token_ids) + self.noise.canvases * canvases * size

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        blocks = canvas_blocks(example, self)
        masked, weights = self.noise(blocks.eligible, rng)
        weights[0] += blocks.seed  # a seed counts once
        copies = blocks.take(np.tile(np.arange(len(blocks.position)), len(masked)))
        masked = np.concatenate(masked)
        weights = np.concatenate(weights)
        return with_canvases(example, self, copies, masked, weights, mask_token_id=self.settings.mask_token_id)

    def held_out_slots(self, options: EvalOptions) -> int:
        size = self.grid.block_size
        if options.exact and size > _MAX_EXACT_BLOCK:
            raise BlockzooError(
                f"--exact sums over every mask pattern, which is too many at a block of {size}. "
                f"It works up to {_MAX_EXACT_BLOCK}. Leave it out, and raise --samples for a smaller error."
            )
        return options.samples * size  # the draws of one block stay in one row

    def lay_out_held_out(
        self, example: Example, options: EvalOptions, row_length: int, rng: np.random.Generator
    ) -> Iterator[HeldOutSegment]:
        """Lays out several canvases of each block. Those that overflow a row get another copy of the history."""
        blocks = canvas_blocks(example, self)
        draws = 0 if options.exact else options.samples
        if draws:
            block_of = np.repeat(np.arange(len(blocks.position)), draws)  # for each canvas
            masked, weights = draw_noise(blocks.eligible[block_of], "elbo", 0, rng)
            weights = weights / draws
        else:
            block_of, (masked, weights) = all_noise(blocks.eligible)
        # A seed counts once, so the canvases of its block share its weight.
        weights = weights + blocks.seed[block_of] / np.bincount(block_of)[block_of, None]

        room = (row_length - len(example.token_ids)) // self.grid.block_size
        room -= room % max(draws, 1)
        for first in range(0, len(block_of), room):
            part = slice(first, first + room)
            canvases = blocks.take(block_of[part])
            mask_id = self.settings.mask_token_id
            history = int(canvases.position[-1, 0])
            segment = with_canvases(
                example, self, canvases, masked[part], weights[part], mask_token_id=mask_id, history=history
            )
            yield HeldOutSegment(segment, draws)


class NoisyRows(DiffusionRows):
    """Noisy context: a single stream of tokens, masked in place."""

    def parts(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Splits an example where the next prompt starts in an answer's last block, since the answer would see it."""
        if self.scope == "all":
            yield from examples
            return
        for example in examples:
            first = repeated = 0
            for count, (_, end) in enumerate(example.answers, 1):
                if end % self.grid.block_size or count == len(example.answers):
                    yield Example(example.token_ids[:end], example.answers[first:count], repeated)
                    first, repeated = count, end

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        length = len(example.token_ids)
        size = self.grid.block_size
        position = np.arange(length + -length % size).reshape(-1, size)
        blocks = Blocks.at(self.grid, position, position, covered(self.spans(example), position.size)[position])
        masked, weights = self.noise(blocks.eligible, rng)
        segment = self.one_stream(example, (weights + blocks.seed).ravel()[:length])
        return corrupted(segment, masked.ravel()[:length], self.settings.mask_token_id)
