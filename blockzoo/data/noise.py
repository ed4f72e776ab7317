"""Which slots of a block are masked, and what each then weighs. Arrays are [blocks, block_size]."""

import math
from typing import NamedTuple

import numpy as np

from blockzoo.options.types import Weighting


class Noise(NamedTuple):
    masked: np.ndarray
    weights: np.ndarray  # 0 where not masked


def draw_noise(eligible: np.ndarray, weighting: Weighting, min_noise: float, rng: np.random.Generator) -> Noise:
    """Independent for each block. A block with any eligible slot gets at least one mask."""
    slots = eligible.sum(axis=1, keepdims=True)
    luck = np.where(eligible, rng.random(eligible.shape), np.inf)  # the lowest are masked
    if weighting == "elbo":
        count = rng.integers(1, np.maximum(slots, 1), endpoint=True)
    else:
        rate = rng.uniform(min_noise, 1, slots.shape)
        count = np.maximum((luck < rate).sum(axis=1, keepdims=True), 1)
    masked = eligible & (luck.argsort(axis=1).argsort(axis=1) < count)
    return Noise(masked, masked * (slots / count if weighting == "elbo" else 1.0))


def all_noise(eligible: np.ndarray) -> tuple[np.ndarray, Noise]:
    """Every pattern of every block, each with its block's index. A weight is elbo's, times the pattern's chance."""
    blocks, masks, weights = [], [], []
    for block, row in enumerate(eligible):
        places = np.flatnonzero(row)
        for pattern in range(1, 2 ** len(places)):
            masked = np.zeros_like(row)
            masked[places] = pattern >> np.arange(len(places)) & 1
            count = pattern.bit_count()
            blocks.append(block)
            masks.append(masked)
            weights.append(masked / (count * math.comb(len(places), count)))
    return np.array(blocks), Noise(np.array(masks), np.array(weights))
