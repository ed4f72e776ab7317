"""A generation's trace: when each token was committed, and how probable it was then. Shapes: b rows, n slots."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclass(frozen=True, kw_only=True)
class Trace:
    passes: list[int]  # for each token of the answer; the prefill is pass 0
    logprobs: list[float]  # for each token of the answer, at `temperature` and without the mask token
    temperature: float  # that of sampling, or 1 for greedy decoding
    # The index, id and pass of what the last block committed past the answer's end. Later passes saw these tokens.
    overrun: list[tuple[int, int, int]]


class TraceState(NamedTuple):
    """Each token's pass and log-probability, for whole rows, so that the host need not look at every step."""

    temperature: Array  # [b]
    passes: Array  # [b, capacity]
    logprobs: Array

    @classmethod
    def empty(cls, capacity: int, temperature: float) -> "TraceState":
        fields: tuple[Any, ...] = (
            np.array([temperature], np.float32),
            np.zeros((1, capacity), np.int32),
            np.zeros((1, capacity), np.float32),
        )
        return cls(*fields)

    def noted(self, index: Array, tokens: Array, logits: Array, passes: Array) -> "TraceState":
        """Record the tokens [b, n] of these logits [b, n, v]. An `index` past the row is dropped."""
        scaled = (logits - logits.max(-1, keepdims=True)) / self.temperature[:, None, None]
        logprobs = jnp.take_along_axis(scaled, tokens[..., None], axis=-1)[..., 0] - jax.nn.logsumexp(scaled, axis=-1)
        place = jnp.arange(len(index))[:, None], index
        return self._replace(
            passes=self.passes.at[place].set(passes[:, None], mode="drop"),
            logprobs=self.logprobs.at[place].set(logprobs, mode="drop"),
        )

    def of_answer(self, start: int, end: int, overrun: dict[int, int]) -> Trace:
        """On the host: the first row's trace. `overrun` has the tokens past `end`, by position."""
        return Trace(
            passes=self.passes[0, start:end].tolist(),
            logprobs=self.logprobs[0, start:end].tolist(),
            temperature=float(self.temperature[0]),
            overrun=[(position - start, token, int(self.passes[0, position])) for position, token in overrun.items()],
        )
