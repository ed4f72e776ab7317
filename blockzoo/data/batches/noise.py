"""Choose which slots of each block are masked, and their weights in the loss. Arrays are [blocks, block_size].

A noise schedule is a function `(eligible, rng)` that gives `masked` and `weights`. With a further axis in front, they
describe several canvases for each block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from blockzoo.options.functions import FunctionError, find_function
from blockzoo.options.types import Weighting


class Noise(NamedTuple):
    masked: np.ndarray
    weights: np.ndarray  # 0 where not masked


def draw_noise(eligible: np.ndarray, weighting: Weighting, min_noise: float, rng: np.random.Generator) -> Noise:
    """Draws a mask pattern for each block independently. A block with any `eligible` slot gets at least one mask.

    "uniform" masks each slot with a probability drawn from U(min_noise, 1), and gives it the weight 1.
    "elbo" masks k of the n eligible slots, with k drawn from 1 to n, and gives each the weight n / k.
    """
    num_eligible = eligible.sum(axis=1, keepdims=True)
    draws = np.where(eligible, rng.random(eligible.shape), np.inf)  # the slots with the lowest draws are masked
    if weighting == "elbo":
        count = rng.integers(1, np.maximum(num_eligible, 1), endpoint=True)
    else:
        rate = rng.uniform(min_noise, 1, num_eligible.shape)
        count = np.maximum((draws < rate).sum(axis=1, keepdims=True), 1)
    masked = eligible & (draws.argsort(axis=1).argsort(axis=1) < count)
    return Noise(masked, masked * (num_eligible / count if weighting == "elbo" else 1.0))


def complementary(eligible: np.ndarray, rng: np.random.Generator, min_noise: float) -> Noise:
    """A uniform draw and its complement, so that every token is scored once (Fast-dLLM v2)."""
    masked = draw_noise(eligible, "uniform", min_noise, rng).masked
    both = np.stack([masked, eligible & ~masked])
    return Noise(both, both * 1.0)


@dataclass(frozen=True)
class NoiseSchedule:
    """The schedule that --noise names, or else that of --loss-weighting. What it gives is checked."""

    name: str | None
    weighting: Weighting
    min_noise: float
    block_size: int

    @cached_property
    def canvases(self) -> int:
        """The count of canvases for each block, from a trial draw. Packing needs it before any real noise is drawn."""
        eligible = np.tri(self.block_size + 1, self.block_size, -1, bool)[:, ::-1]
        rng = np.random.default_rng(0)
        return len(self._draw(eligible, rng).masked)

    def __call__(self, eligible: np.ndarray, rng: np.random.Generator) -> Noise:
        """Draws noise of the shape [canvases, blocks, block_size]."""
        if len((noise := self._draw(eligible, rng)).masked) != self.canvases:
            raise FunctionError(f"--noise {self.name} must give the same count of canvases each time. Mend it.")
        return noise

    @cached_property
    def _function(self) -> Callable[[np.ndarray, np.random.Generator], tuple]:
        if self.name is None:
            return lambda eligible, rng: draw_noise(eligible, self.weighting, self.min_noise, rng)
        return find_function(self.name, {"complementary": partial(complementary, min_noise=self.min_noise)}, "--noise")

    def _draw(self, eligible: np.ndarray, rng: np.random.Generator) -> Noise:
        function = self._function
        fix = "A schedule takes (eligible, rng), and gives (masked, weights), both of the shape of `eligible`."
        try:
            masked, weights = function(eligible.copy(), rng)
            masked = np.array(masked, bool, ndmin=3)
            weights = np.array(weights, float, ndmin=3)
        except Exception as error:  # a user's code may raise anything
            raise FunctionError(f"--noise {self.name} failed with {error!r}. {fix}") from error
        if masked.shape[1:] != eligible.shape or weights.shape != masked.shape or not len(masked):
            raise FunctionError(
                f"--noise {self.name} gave {masked.shape[1:]} and {weights.shape[1:]} for {eligible.shape}. {fix}"
            )
        if (masked & ~eligible).any():
            raise FunctionError(f"--noise {self.name} masks a seed or a prompt's token. Mask only what is `eligible`.")
        if not ((weights >= 0) & (weights < np.inf)).all() or weights[~masked].any():
            raise FunctionError(
                f"--noise {self.name} must give finite weights of 0 or more, and 0 where it masks nothing."
            )
        return Noise(masked, weights)


def all_noise(eligible: np.ndarray) -> tuple[np.ndarray, Noise]:
    """Lists every mask pattern of every block, for the exact likelihood bound.

    Returns the block that each pattern belongs to, [patterns], and the noise, [patterns, block_size]. A masked slot's
    weight is the "elbo" weight times the probability of drawing that pattern.
    """
    blocks = []
    masks = []
    weights = []
    for block, is_eligible in enumerate(eligible):
        places = np.flatnonzero(is_eligible)
        for pattern in range(1, 2 ** len(places)):
            masked = np.zeros_like(is_eligible)
            masked[places] = pattern >> np.arange(len(places)) & 1
            count = pattern.bit_count()
            blocks.append(block)
            masks.append(masked)
            weights.append(masked / (count * math.comb(len(places), count)))
    return np.array(blocks), Noise(np.array(masks), np.array(weights))
