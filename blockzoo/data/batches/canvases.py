"""Canvases: copies of an example's blocks, with some tokens masked, that follow its clean tokens in a row."""

from typing import NamedTuple

import numpy as np

from blockzoo.contracts.settings import Grid
from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batches.batch import Segment
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example


class Blocks(NamedTuple):
    """Blocks of an example. Each field is [blocks, block_size]."""

    position: np.ndarray
    source: np.ndarray  # the position whose token stands here: past an answer's end, that of its last token
    eligible: np.ndarray  # may be masked
    seed: np.ndarray  # is scored although it is clean

    @classmethod
    def at(cls, grid: Grid, position: np.ndarray, source: np.ndarray, in_scope: np.ndarray) -> "Blocks":
        is_seed = position % grid.block_size < grid.offset
        return cls(position, source, in_scope & ~is_seed, in_scope & is_seed & (position >= grid.offset))

    def take(self, index: np.ndarray | slice) -> "Blocks":
        return Blocks(*(field[index] for field in self))


def canvas_blocks(example: Example, builder: RowBuilder) -> Blocks:
    """The blocks that each answer reaches into. Its last block ends in fill, so it never shows the next turn."""
    size = builder.grid.block_size
    parts = []
    for start, end in builder.spans(example):
        position = np.arange(start - start % size, end + -end % size).reshape(-1, size)
        parts.append(Blocks.at(builder.grid, position, np.minimum(position, end - 1), position >= start))
    return Blocks(*map(np.concatenate, zip(*parts, strict=True)))


def with_canvases(
    example: Example,
    builder: RowBuilder,
    blocks: Blocks,
    masked: np.ndarray,
    weights: np.ndarray,
    *,
    mask_token_id: int,
    history: int | None = None,
) -> Segment:
    """The first `history` clean tokens, by default all, and then the blocks as canvases 1, 2 and so on."""
    clean = np.arange(len(example.token_ids))[:history]
    canvas = np.repeat(np.arange(len(masked)) + 1, builder.grid.block_size)
    segment = builder.segment(
        example,
        position=np.append(clean, blocks.position),
        source=np.append(clean, blocks.source),
        canvas=np.append(np.full(len(clean), CLEAN), canvas),
        weights=np.append(np.zeros(len(clean)), weights),
    )
    return corrupted(segment, np.append(np.zeros(len(clean), bool), masked), mask_token_id)


def corrupted(segment: Segment, masked: np.ndarray, mask_token_id: int) -> Segment:
    """The segment, with the mask token as the input of the `masked` slots."""
    return segment | {"token_ids": np.where(masked, mask_token_id, segment["token_ids"]), "corruption_mask": masked}
