"""The log-probabilities of tokens, under the model's own logits. Shapes: b rows, n slots, v vocabulary."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.options.generation import MAX_ALTERNATIVES


@dataclass(frozen=True)
class TokenLogprob:
    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens with their log-probabilities, from the likeliest on


class Ranked(NamedTuple):
    """For each slot [b, n, 1 + alternatives]: its own token, and then the likeliest ones."""

    ids: Array
    values: Array  # their log-probabilities

    @classmethod
    def of(cls, tokens: Array, logits: Array) -> "Ranked":
        best = jax.lax.top_k(logits, min(MAX_ALTERNATIVES, logits.shape[-1]))[1]
        ids = jnp.concatenate([tokens[..., None], best], axis=-1)
        return cls(ids, jnp.take_along_axis(logits, ids, axis=-1) - jax.nn.logsumexp(logits, axis=-1, keepdims=True))

    def at(self, slot: int, alternatives: int) -> TokenLogprob:
        """On the host: the first row's entry."""
        ids, values = (x[0, slot, : 1 + alternatives].tolist() for x in self)
        top = [(token, value) for token, value in zip(ids[1:], values[1:], strict=True) if value > -np.inf]
        return TokenLogprob(ids[0], values[0], top)


class RecentLogprobs(NamedTuple):
    """A ring of log-probabilities by position, with room for one step. The host reads it after every step."""

    is_wanted: Array  # [b]
    ids: Array  # [b, size, 1 + alternatives]: the written token, and then the likeliest ones
    values: Array

    @classmethod
    def empty(cls, size: int, *, is_wanted: bool) -> "RecentLogprobs":
        shape = 1, size, 1 + MAX_ALTERNATIVES
        fields: tuple[Any, ...] = np.array([is_wanted]), np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        return cls(*fields)

    def noted(self, position: Array, tokens: Array, is_kept: Array, logits: Array) -> "RecentLogprobs":
        """Record the kept tokens [b, n] of these logits [b, n, v]. A batch that wants none skips the work."""

        def with_new() -> "RecentLogprobs":
            size = self.ids.shape[1]
            ids, values = Ranked.of(tokens, logits)
            place = np.s_[jnp.arange(len(ids))[:, None], jnp.where(is_kept, position % size, size), : ids.shape[-1]]
            return self._replace(
                ids=self.ids.at[place].set(ids, mode="drop"), values=self.values.at[place].set(values, mode="drop")
            )

        return jax.lax.cond(self.is_wanted.any(), with_new, lambda: self)

    def at(self, position: int, alternatives: int) -> TokenLogprob:
        """On the host: the first row's entry for a position."""
        return Ranked(self.ids, self.values).at(position % self.ids.shape[1], alternatives)
