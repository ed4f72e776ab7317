"""Choose which slots of each block are masked, and their weights in the loss. Arrays are [blocks, block_size]."""

import math
from typing import NamedTuple

import numpy as np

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


def all_noise(eligible: np.ndarray) -> tuple[np.ndarray, Noise]:
    """Lists every mask pattern of every block, for the exact likelihood bound.

    Returns the block that each pattern belongs to, [patterns], and the noise, [patterns, block_size]. A masked slot's
    weight is the "elbo" weight times the probability of drawing that pattern.
    """
    blocks, masks, weights = [], [], []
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
