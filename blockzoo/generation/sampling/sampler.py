"""From logits to tokens: a grammar's masks, the penalties, temperature, top-k and top-p.

The parameters are arrays with one value a row, so rows may differ, and another value of one compiles nothing.
A batch skips a stage that no row uses: by a branch, or by a program without it if its parameter is None.
Shapes: b rows, n slots, v vocabulary, t tokens of a row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.options.generation import SamplingOptions

_SHORTLIST = 256
_GROUP = 128
NO_TOKEN = -1


class TokenMasks(NamedTuple):
    """The tokens that a grammar allows at the next positions of each row."""

    first: Array  # [b]: the position of the first mask
    known: Array  # [b]: the count of masks; 0 for a row without a grammar
    masks: Array  # [b, most, v / 32]: a bit for each token


class SamplingParams(NamedTuple):
    """Each field leads with the batch axis."""

    repetition_penalty: Array | None  # 1 is none; None leaves out the next two as well
    presence_penalty: Array
    frequency_penalty: Array
    temperature: Array | None  # 0 is greedy
    top_k: Array  # 0 keeps all tokens
    top_p: Array
    unmask_number: Array  # what the unmasking rule goes by, such as its threshold
    key: Array  # [b, 2]: the row's own random key, so that its samples do not depend on the other rows
    allowed: TokenMasks | None = None

    @classmethod
    def of(cls, options: Sequence[SamplingOptions], numbers: Sequence[int]) -> "SamplingParams":
        """A row for each of the options. `numbers` tells apart the rows that share a seed. None means off."""
        # Whatever the user gave must stay positive, or finite, in 32 bits.
        penalties = [np.clip(row.repetition_penalty or 1, 1e-30, 1e30) for row in options]
        temperatures = [np.clip(row.temperature, 1e-30, 1e30) if row.temperature else 0 for row in options]
        seeds = zip((row.seed for row in options), numbers, strict=True)
        fields = (
            np.array(penalties, np.float32),
            np.array([row.presence_penalty for row in options], np.float32),
            np.array([row.frequency_penalty for row in options], np.float32),
            np.array(temperatures, np.float32),
            np.array([min(row.top_k or 0, np.iinfo(np.int32).max) for row in options], np.int32),
            np.array([row.top_p or 1 for row in options], np.float32),
            np.array([min(row.unmask_number, 1e30) for row in options], np.float32),
            np.stack([np.random.SeedSequence(seed).generate_state(2) for seed in seeds]),
        )
        return cls(*fields)  # type: ignore[arg-type]

    @property
    def has_penalty(self) -> Array:
        return ((self.repetition_penalty != 1) | (self.presence_penalty != 0) | (self.frequency_penalty != 0)).any()


def restrict(params: SamplingParams, logits: Array, position: Array) -> Array:
    """Logits [b, n, v] for these positions [b, n], with minus infinity for the tokens that a grammar rules out."""
    if (allowed := params.allowed) is None:
        return logits

    def restricted() -> Array:
        index = position - allowed.first[:, None]
        words = jnp.take_along_axis(allowed.masks, index[..., None], axis=1, mode="clip")
        bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(*index.shape, -1)
        is_known = (index >= 0) & (index < allowed.known[:, None])
        return jnp.where(is_known[..., None] & (bits[..., : logits.shape[-1]] == 0), -jnp.inf, logits)

    return jax.lax.cond(allowed.known.any(), restricted, lambda: logits)


@jax.jit  # so that it is traced once for each shape, and not once for each program
def penalise(params: SamplingParams, logits: Array, tokens: Array, is_seen: Array, prompt_length: Array) -> Array:
    """Logits [b, n, v] after the penalties. A batch without any skips them.

    `is_seen` [b, n, t] or [b, 1, t] says which of its row's `tokens` [b, t] count for each slot. The repetition penalty
    counts the prompt's tokens too. The presence and frequency penalties count only the answer's, as OpenAI's do.
    """
    if params.repetition_penalty is None:
        return logits
    rows, slots, vocab_size = logits.shape
    penalty = params.repetition_penalty[:, None, None]

    def places(counts: Array) -> tuple[Array, ...]:
        ids = jnp.where(counts, tokens[:, None], vocab_size)  # one past the vocabulary, where a write is dropped
        return jnp.arange(rows)[:, None, None], jnp.arange(slots)[:, None], ids

    def penalised() -> Array:
        is_written = is_seen & (jnp.arange(tokens.shape[1]) >= prompt_length[:, None, None])
        seen, written = places(is_seen), places(is_written)
        # Every copy of a token sets the same value, so it is penalised once. Every copy adds, so those are counted.
        before = logits.at[seen].get(mode="clip")
        after = logits.at[seen].set(jnp.where(before < 0, before * penalty, before / penalty), mode="drop")
        present = after.at[written].get(mode="clip") - params.presence_penalty[:, None, None]
        after = after.at[written].set(present, mode="drop")
        return after.at[written].add(-params.frequency_penalty[:, None, None], mode="drop")

    return jax.lax.cond(params.has_penalty, penalised, lambda: logits)


@jax.jit
def sample(params: SamplingParams, logits: Array, draw: Array) -> Array:
    """Token ids [b, n] for logits [b, n, v], or `NO_TOKEN` where those are not finite.

    `draw` picks which of a row's random numbers are used. It is [b] for one draw over all slots of a row, or [b, n] for
    a draw each. A batch of greedy rows skips the random numbers, and one without top-k or top-p skips the truncation.
    """
    tokens = argmax(perturbed(params, logits, draw))
    return jnp.where(jnp.isfinite(jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]), tokens, NO_TOKEN)


def perturbed(params: SamplingParams, logits: Array, draw: Array, *, in_logits: bool = False) -> Array:
    """Scores [b, n, v] whose largest is the sample. They are in units of the temperature, unless `in_logits`."""
    shape = logits.shape[draw.ndim :]  # of one draw

    def noise_for(key: Array, draw: Array) -> Array:
        return jax.random.gumbel(jax.random.fold_in(key, draw), shape)

    def at_random(temperature: Array) -> Array:
        is_sampled = temperature > 0
        divisor = jnp.where(is_sampled, temperature, 1)
        scaled = (logits - _nan_on_top(logits).max(-1, keepdims=True)) / divisor
        noise = jax.vmap(noise_for if draw.ndim == 1 else jax.vmap(noise_for, (None, 0)))(params.key, draw)
        # The largest sum of a logit and Gumbel noise is a sample of the softmax.
        scores = jnp.where(scaled < _cutoff(scaled, params), -jnp.inf, scaled + noise * is_sampled)
        return scores * divisor if in_logits else scores

    if params.temperature is None:
        return logits
    temperature = params.temperature[:, None, None]
    return jax.lax.cond((temperature > 0).any(), at_random, lambda _: logits, temperature)


def argmax(logits: Array) -> Array:
    """Over the last axis. XLA's CPU code vectorises a maximum and not an argmax, so the best group is found first."""
    groups = _in_groups(logits)
    best = groups.max(-1).argmax(-1)
    return best * _GROUP + jnp.take_along_axis(groups, best[..., None, None], axis=-2)[..., 0, :].argmax(-1)


def top_k(logits: Array, count: int) -> tuple[Array, Array]:
    """The largest values of the last axis, and their indices. They lie in the groups that have the largest maxima."""
    groups = _in_groups(logits)
    best = jax.lax.top_k(groups.max(-1), min(count, groups.shape[-2]))[1]
    shortlist = jnp.take_along_axis(groups, best[..., None], axis=-2).reshape(*best.shape[:-1], -1)
    values, place = jax.lax.top_k(shortlist, count)
    indices = jnp.take_along_axis(best, place // _GROUP, axis=-1) * _GROUP + place % _GROUP
    return values, jnp.minimum(indices, logits.shape[-1] - 1)


def _in_groups(logits: Array) -> Array:
    *lead, size = logits.shape
    padded = jnp.pad(_nan_on_top(logits), [(0, 0)] * len(lead) + [(0, -size % _GROUP)], constant_values=-jnp.inf)
    return padded.reshape(*lead, -1, _GROUP)


def probability_of(tokens: Array, logits: Array) -> Array:
    """[b, n]: each token's probability, before temperature and truncation."""
    return 1 / jnp.exp(logits - jnp.take_along_axis(logits, tokens[..., None], axis=-1)).sum(-1)


def _nan_on_top(logits: Array) -> Array:
    """XLA's maximum skips NaN in some versions and spreads it in others. Either way, a finite token would be picked."""
    return jnp.where(jnp.isnan(logits), jnp.inf, logits)


def _cutoff(logits: Array, params: SamplingParams) -> Array:
    """[b, n, 1]: the lowest logit that top-k and then top-p keep."""
    top_k = params.top_k[:, None, None]
    top_p = params.top_p[:, None, None]
    truncates = (top_k > 0) | (top_p < 1)

    def mass_of(values: Array) -> Array:
        return jnp.exp(values - logits.max(-1, keepdims=True))

    def among_all() -> Array:
        count = jnp.where(top_k > 0, jnp.minimum(top_k, logits.shape[-1]), logits.shape[-1])
        by_count = _highest_cutoff(logits, jnp.ones_like(logits, jnp.int32), count)
        is_kept = logits >= by_count
        mass = jnp.where(is_kept, mass_of(logits), 0)
        ties = is_kept.sum(-1, keepdims=True) - count
        total = mass.sum(-1, keepdims=True) - ties * mass_of(by_count)  # of just k tokens
        return jnp.where(top_p < 1, jnp.maximum(_highest_cutoff(logits, mass, top_p * total), by_count), by_count)

    def among_best() -> Array:
        """`lax.top_k` compiles its count in, so one shortlist serves every small k, and most values of p."""
        ranked = jax.lax.top_k(logits, min(_SHORTLIST, logits.shape[-1]))[0]
        is_kept = (top_k == 0) | (jnp.arange(ranked.shape[-1]) < top_k)
        mass = jnp.where(is_kept, mass_of(ranked), 0)
        total = jnp.where(top_k > 0, mass.sum(-1, keepdims=True), mass_of(logits).sum(-1, keepdims=True))
        likelier = (mass.cumsum(-1) - mass) / total  # the probability of the tokens before each
        is_kept &= (top_p == 1) | (likelier < top_p) | (likelier == 0)
        is_too_short = truncates & jnp.where(top_k > 0, top_k > _SHORTLIST, is_kept[..., -1:])
        cutoff = jnp.where(truncates, jnp.where(is_kept, ranked, jnp.inf).min(-1, keepdims=True), -jnp.inf)
        return jax.lax.cond(is_too_short.any(), lambda: jnp.where(is_too_short, among_all(), cutoff), lambda: cutoff)

    return jax.lax.cond(truncates.any(), among_best, lambda: jnp.full_like(logits[..., :1], -jnp.inf))


def _highest_cutoff(logits: Array, weights: Array, goal: Array) -> Array:
    """[b, n, 1]: the highest logit from which on the weights come to `goal`, or else the lowest logit.

    Bisection finds it without sorting the vocabulary. The bits of positive floats are in the order of their values.
    """
    distances = jax.lax.bitcast_convert_type(logits.max(-1, keepdims=True) - logits, jnp.int32)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        reaches = jnp.sum(weights, -1, where=distances <= middle, keepdims=True) >= goal
        return jnp.where(reaches, low, jnp.minimum(middle + 1, high)), jnp.where(reaches, middle, high)

    zeros = jnp.zeros_like(distances[..., :1])
    distance = jax.lax.fori_loop(0, 31, halve, (zeros, zeros + np.float32(np.inf).view(np.int32)))[1]
    return jnp.where(distances <= distance, logits, jnp.inf).min(-1, keepdims=True)
