"""Lay an example out in slots: one stream, or the clean tokens and a canvas for each block that is scored."""

from typing import NamedTuple

import numpy as np

from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batch import Segment
from blockzoo.data.example import Example, covered
from blockzoo.data.noise import Noise, draw_noise
from blockzoo.data.row_builder import RowBuilder


class Blocks(NamedTuple):
    """Blocks of an example that hold something in scope. Each field is [blocks, block_size]."""

    position: np.ndarray
    source: np.ndarray  # the position whose token stands here: past an answer's end, that of its last token
    eligible: np.ndarray  # may be masked
    seed: np.ndarray  # scored although clean

    def take(self, index: np.ndarray | slice) -> "Blocks":
        return Blocks(*(field[index] for field in self))


def lay_out(example: Example, builder: RowBuilder, rng: np.random.Generator) -> Segment:
    """The slots of one training example, with fresh noise."""
    if builder.has_canvases:
        blocks = canvas_blocks(example, builder)
        noise = draw_noise(blocks.eligible, builder.weighting, builder.min_noise, rng)
        return with_canvases(example, builder, blocks, noise.masked, noise.weights + blocks.seed)
    length = len(example.token_ids)
    masked, weights = (_draw_draft_starts if builder.drafts else _draw_in_place)(example, builder, rng)
    return _segment(example, builder, np.arange(length), np.arange(length), np.full(length, CLEAN), masked, weights)


def canvas_blocks(example: Example, builder: RowBuilder) -> Blocks:
    """A block for each answer that reaches into it. It ends in fill, so it never shows the next turn."""
    size = builder.grid.block_size
    parts = []
    for start, end in builder.spans(example):
        position = np.arange(start - start % size, end + -end % size).reshape(-1, size)
        parts.append(_blocks(builder, position, np.minimum(position, end - 1), position >= start))
    return Blocks(*map(np.concatenate, zip(*parts, strict=True)))


def with_canvases(
    example: Example,
    builder: RowBuilder,
    blocks: Blocks,
    masked: np.ndarray,
    weights: np.ndarray,
    history: int | None = None,
) -> Segment:
    """The first `history` clean tokens, by default all, and then the blocks as canvases 1, 2 and so on."""
    clean = np.arange(len(example.token_ids))[:history]
    canvas = np.repeat(np.arange(len(masked)) + 1, builder.grid.block_size)
    return _segment(
        example,
        builder,
        position=np.append(clean, blocks.position),
        source=np.append(clean, blocks.source),
        canvas=np.append(np.full(len(clean), CLEAN), canvas),
        masked=np.append(np.zeros(len(clean), bool), masked),
        weights=np.append(np.zeros(len(clean)), weights),
    )


def _draw_in_place(example: Example, builder: RowBuilder, rng: np.random.Generator) -> Noise:
    length, size = len(example.token_ids), builder.grid.block_size
    position = np.arange(length + -length % size).reshape(-1, size)
    blocks = _blocks(builder, position, position, covered(builder.spans(example), position.size)[position])
    noise = draw_noise(blocks.eligible, builder.weighting, builder.min_noise, rng)
    return Noise(noise.masked.ravel()[:length], (noise.weights + blocks.seed).ravel()[:length])


def _draw_draft_starts(example: Example, builder: RowBuilder, rng: np.random.Generator) -> Noise:
    """Nothing is masked here: the loss hangs a canvas on each token that has a weight."""
    length = len(example.token_ids)
    weights = np.zeros(length)
    weights[rng.permutation(builder.draft_starts(example))[: builder.scored_tokens(example)]] = 1
    return Noise(np.zeros(length, bool), weights)


def _blocks(builder: RowBuilder, position: np.ndarray, source: np.ndarray, in_scope: np.ndarray) -> Blocks:
    size, offset = builder.grid
    is_seed = position % size < offset
    return Blocks(position, source, in_scope & ~is_seed, in_scope & is_seed & (position >= offset))


def _segment(
    example: Example,
    builder: RowBuilder,
    position: np.ndarray,
    source: np.ndarray,
    canvas: np.ndarray,
    masked: np.ndarray,
    weights: np.ndarray,
) -> Segment:
    targets = example.token_ids[source]
    return {
        "token_ids": np.where(masked, builder.diffusion.mask_token_id, targets) if builder.diffusion else targets,
        "target_ids": targets,
        "position": position,
        "block": position // builder.grid.block_size,
        "canvas": canvas,
        "completion_mask": builder.completion_mask(example)[source],
        "corruption_mask": masked,
        "targets_loss_mask": weights,
    }
