"""From logits to tokens: temperature, top-k and top-p.

The parameters are arrays with one value a row, so rows of a batch may differ, and a new value compiles nothing.
Shapes: b rows, n slots, v vocabulary.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.options.generation import SamplingOptions


class SamplingParams(NamedTuple):
    """Each field leads with the batch axis."""

    temperature: Array  # 0 is greedy
    top_k: Array  # 0 keeps all tokens
    top_p: Array
    threshold: Array  # block decoding commits every token that is at least this confident
    key: Array  # [b, 2]: the row's own random key, so that its samples do not depend on the other rows

    @classmethod
    def of(cls, options: Sequence[SamplingOptions], numbers: Sequence[int]) -> "SamplingParams":
        """A row for each of the options. `numbers` tells apart the rows that share a seed."""
        # Whatever the user gave must stay positive, or finite, in 32 bits.
        temperatures = [np.clip(row.temperature, 1e-30, 1e30) if row.temperature else 0 for row in options]
        seeds = zip((row.seed for row in options), numbers, strict=True)
        fields = (
            np.array(temperatures, np.float32),
            np.array([min(row.top_k, np.iinfo(np.int32).max) for row in options], np.int32),
            np.array([row.top_p for row in options], np.float32),
            np.array([min(row.threshold, 2) for row in options], np.float32),
            np.stack([np.random.SeedSequence(seed).generate_state(2) for seed in seeds]),
        )
        return cls(*fields)  # type: ignore[arg-type]


@jax.jit  # so that it is traced once for each shape, and not once for each program
def sample(params: SamplingParams, logits: Array, draw: Array) -> Array:
    """Token ids [b, n] for logits [b, n, v].

    `draw` picks which of a row's random numbers are used. It is [b] for one draw over all slots of a row, or [b, n] for
    a draw each. A batch of greedy rows skips the random numbers, and one without top-k or top-p skips the truncation.
    """

    def drawn(key: Array, logits: Array, draw: Array) -> Array:
        return jax.random.categorical(jax.random.fold_in(key, draw), logits)

    def at_random() -> Array:
        temperature = jnp.where(params.temperature > 0, params.temperature, 1)[:, None, None]
        scaled = (logits - logits.max(-1, keepdims=True)) / temperature
        truncates = ((params.top_k > 0) | (params.top_p < 1)).any()
        scaled = jnp.where(-scaled <= _cutoff(-scaled, params, truncates), scaled, -jnp.inf)
        in_row = drawn if draw.ndim == 1 else jax.vmap(drawn, (None, 0, 0))
        return jnp.where(params.temperature[:, None] > 0, jax.vmap(in_row)(params.key, scaled, draw), greedy)

    greedy = logits.argmax(-1)
    return jax.lax.cond((params.temperature > 0).any(), at_random, lambda: greedy)


def probability_of(tokens: Array, logits: Array) -> Array:
    """[b, n]: each token's probability, before temperature and truncation."""
    return 1 / jnp.exp(logits - jnp.take_along_axis(logits, tokens[..., None], axis=-1)).sum(-1)


def _cutoff(gaps: Array, params: SamplingParams, truncates: Array) -> Array:
    """[b, n, 1]: the largest gap to the best logit that top-k and then top-p keep. `gaps` is [b, n, v].

    `lax.top_k` would compile k in, and sorting the vocabulary is slow. So each cutoff is found by a binary search. It
    is exact, because it runs over the bits of the floats, which for positive floats are in the order of their values.
    """
    bits = jax.lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)
    top_k, top_p = params.top_k[:, None, None], params.top_p[:, None, None]

    def next_cutoff(stage: Array, cutoff: Array) -> Array:
        """Stage 0 needs k tokens. Stage 1 needs the share p of the probability that stage 0 has left."""
        mass = jnp.where(bits <= cutoff, jnp.where(stage == 0, 1, jnp.exp(-gaps)), 0)
        needed = jnp.where(stage == 0, top_k, top_p * mass.sum(-1, keepdims=True))

        def halved(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            is_enough = jnp.where(bits <= middle, mass, 0).sum(-1, keepdims=True) >= needed
            return jnp.where(is_enough, low, middle + 1), jnp.where(is_enough, middle, high)

        applies = jnp.where(stage == 0, top_k > 0, top_p < 1)
        found = jax.lax.fori_loop(0, jnp.where(applies.any(), 31, 0), halved, (jnp.zeros_like(cutoff), cutoff))[1]
        return jnp.where(applies, found, cutoff)

    everything = jnp.full((*gaps.shape[:2], 1), np.float32(np.inf).view(np.int32))
    return jax.lax.bitcast_convert_type(jax.lax.fori_loop(0, 2 * truncates, next_cutoff, everything), jnp.float32)
