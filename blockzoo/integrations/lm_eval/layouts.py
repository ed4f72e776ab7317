"""How a context and its continuation become slots, whose weighted losses add up to the continuation's score."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batches.batch import Segment
from blockzoo.data.batches.canvases import Blocks, canvas_blocks, with_canvases
from blockzoo.data.batches.noise import Noise, all_noise, draw_noise
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]

    @property
    def length(self) -> int:
        return len(self.context) + len(self.continuation)

    def example(self) -> Example:
        return Example(np.array(self.context + self.continuation), ((len(self.context), self.length),))


class Piece(NamedTuple):
    """A segment to score, and what each of its slots counts for."""

    segment: Segment
    pair: np.ndarray  # the index of the pair that the slot counts for
    decides_greedy: np.ndarray  # the pair is greedy if each such slot's token is the likeliest


class CausalLayout:
    likelihood = "exact"  # what the scores are, in words

    def row_slots(self, pair: Pair) -> int:
        """The shortest row that the pair can be laid out in."""
        return pair.length

    def pieces(self, pairs: Sequence[Pair], row_length: int) -> Iterator[Piece]:
        """Lays out the pairs. One-token choices, such as a multiple-choice question's letters, share their context."""
        choices = defaultdict(list)
        for index, pair in enumerate(pairs):
            if len(pair.continuation) == 1:
                choices[tuple(pair.context)].append(index)
            else:
                is_scored = np.arange(pair.length) >= len(pair.context)
                yield Piece(RowBuilder().one_stream(pair.example(), is_scored), np.full(pair.length, index), is_scored)
        for context, indices in choices.items():
            room = row_length - len(context)
            for first in range(0, len(indices), room):
                yield self._side_by_side(pairs, indices[first : first + room])

    def _side_by_side(self, pairs: Sequence[Pair], indices: list[int]) -> Piece:
        """Lays out each choice as a canvas of one slot, so that all are read from the context's last output."""
        context = pairs[indices[0]].context
        example = Pair(context, [pairs[index].continuation[0] for index in indices]).example()
        slot = np.arange(len(example.token_ids))
        is_choice = slot >= len(context)
        canvas = np.where(is_choice, CLEAN + 1 + slot - len(context), CLEAN)
        position = np.minimum(slot, len(context))
        segment = RowBuilder().segment(example, position, source=slot, canvas=canvas, weights=is_choice)
        return Piece(segment, np.append(np.full(len(context), indices[0]), indices), is_choice)


class BoundLayout:
    """Scores a diffusion model by the likelihood bound of `eval`, except in the last block.

    A continuation is no answer that has ended. Fill would charge it for stopping, and its copies of the last token
    would give that token away. So the slots after it stay masked, and are not scored.
    """

    def __init__(self, settings: DiffusionSettings, samples: int, seed: int) -> None:
        self._builder = BlockDiffusion().rows_for(settings)
        self._mask_id = settings.mask_token_id
        self._samples = samples
        self._seed = seed
        self._size, offset = self._builder.grid
        self.likelihood = "lower bound" if self._is_summed(self._size - offset) else "estimate of a lower bound"

    def row_slots(self, pair: Pair) -> int:
        """Twice the pair's length and a block, so that the history, which each row repeats, takes at most half."""
        return 2 * pair.length + self._size

    def pieces(self, pairs: Sequence[Pair], row_length: int) -> Iterator[Piece]:
        for index, pair in enumerate(pairs):
            example = pair.example()
            canvases, noise, decides_greedy = self._canvases(example)
            room = (row_length - pair.length) // self._size
            for first in range(0, len(decides_greedy), room):
                part = slice(first, first + room)
                blocks = canvases.take(part)
                masked = noise.masked[part] | (blocks.position >= pair.length)
                history = int(blocks.position[-1, 0])
                segment = with_canvases(
                    example,
                    self._builder,
                    blocks,
                    masked,
                    noise.weights[part],
                    mask_token_id=self._mask_id,
                    history=history,
                )
                deciding = np.append(np.zeros(history, bool), decides_greedy[part])
                yield Piece(segment, np.full(len(deciding), index), deciding)

    def _canvases(self, example: Example) -> tuple[Blocks, Noise, np.ndarray]:
        """The canvases of all blocks, their noise, and their slots that decide on `is_greedy`."""
        blocks = canvas_blocks(example, self._builder)
        is_real = blocks.position < len(example.token_ids)
        blocks = blocks._replace(eligible=blocks.eligible & is_real, seed=blocks.seed & is_real)
        # The masks follow from the tokens, so a score does not depend on the other requests.
        rng = np.random.default_rng([self._seed, *example.token_ids.tolist()])
        parts = [self._block(eligible, seed, rng) for eligible, seed in zip(blocks.eligible, blocks.seed, strict=True)]
        masked, weights, decides_greedy = map(np.concatenate, zip(*parts, strict=True))
        block_of = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
        return blocks.take(block_of), Noise(masked, weights), decides_greedy

    def _block(self, eligible: np.ndarray, seed: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """One block's masks, loss weights and slots that decide on `is_greedy`, as [canvases, block_size]."""
        if not eligible.any():
            return eligible[None], seed[None].astype(float), seed[None]
        slot = np.arange(self._size)
        places = np.flatnonzero(eligible)[:, None]
        if self._is_summed(len(places)):
            noise = all_noise(eligible[None])[1]
        else:
            drawn = draw_noise(np.tile(eligible, (self._samples, 1)), "elbo", 0, rng)
            noise = Noise(drawn.masked, drawn.weights / self._samples)
        # Writing from left to right decides on `is_greedy`. A pattern that both need is run once.
        in_order = eligible & (slot >= places)
        masked, canvas = np.unique(np.concatenate([in_order, noise.masked]), axis=0, return_inverse=True)
        weights = np.zeros(masked.shape)
        decides_greedy = np.zeros_like(masked)
        np.add.at(weights, canvas.ravel()[len(places) :], noise.weights)
        decides_greedy[canvas.ravel()[: len(places)]] = slot == places
        weights[0, seed] = 1  # a seed counts once
        decides_greedy[0, seed] = True
        return masked, weights, decides_greedy

    def _is_summed(self, eligible: int) -> bool:
        """Whether all mask patterns of that many slots are run, and not a sample of them."""
        return 2**eligible - 1 <= self._samples


Layout = CausalLayout | BoundLayout
