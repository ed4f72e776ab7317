"""What the engine needs of a decoder, and the sequences that every decoder writes into.

Shapes: b rows, n slots. A row's *capacity* is its room for the prompt, the answer and the slots of one more pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.contracts.settings import Grid
from blockzoo.generation.sampling.grammar import Constraint
from blockzoo.generation.sampling.logprobs import RecentLogprobs
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.generation.sampling.trace import TraceState
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.models.language_model import LanguageModel

T = TypeVar("T")


class Sequences(NamedTuple):
    """The text so far. Each field leads with the batch axis."""

    tokens: Array  # [b, capacity], by position; where open, the mask token if the model has one
    is_open: Array  # [b, capacity]: no token is committed here yet
    start: Array  # the position where the next pass starts
    end: Array  # just past the answer: the length that was asked for, or else its first stop token
    prompt_length: Array
    stop_ids: Array  # [b, any]
    forwards: Array  # passes after the prefill, while the row was unfinished
    logprobs: RecentLogprobs | None = None
    trace: TraceState | None = None

    @property
    def unfinished(self) -> Array:
        return (self.is_open & (np.arange(self.is_open.shape[-1]) < self.end[:, None])).any(-1)

    def after_pass(self) -> "Sequences":
        return self._replace(forwards=self.forwards + self.unfinished)

    def written(self, position: Array, tokens: Array, is_kept: Array, logits: Array) -> "Sequences":
        """Write the kept `tokens` at their positions, all three [b, n]. A stop token moves its row's end.

        `logits` [b, n, v] are the model's own, for the log-probabilities.
        """
        row = jnp.arange(len(position))[:, None]
        index = jnp.where(is_kept, position, self.tokens.shape[1])  # one past the row, where a write is dropped
        stops = is_kept & (tokens[..., None] == self.stop_ids[:, None]).any(-1)
        return self._replace(
            tokens=self.tokens.at[row, index].set(tokens, mode="drop"),
            is_open=self.is_open.at[row, index].set(False, mode="drop"),
            end=jnp.minimum(self.end, jnp.where(stops, position + 1, self.end[:, None]).min(axis=1)),
            logprobs=self.logprobs and self.logprobs.noted(position, tokens, is_kept, logits),
            trace=self.trace and self.trace.noted(index, tokens, logits, self.forwards),
        )

    def cut(self, first: Array, width: int) -> "Sequences":
        """The sequences with only `width` positions of each row: those from `first` [b] on, or else the last."""
        width = min(width, self.tokens.shape[1])
        return self._replace(tokens=window(self.tokens, first, width), is_open=window(self.is_open, first, width))

    def updated(self, later: "Sequences") -> "Sequences":
        """On the host: `later` sequences that were `cut` at these ones' start, made whole again."""
        rows, capacity = self.tokens.shape
        width = later.tokens.shape[1]
        place = np.arange(rows)[:, None], np.minimum(self.start, capacity - width)[:, None] + np.arange(width)
        whole: dict[str, Any] = {"tokens": np.array(self.tokens), "is_open": np.array(self.is_open)}
        for name, field in whole.items():
            field[place] = getattr(later, name)
        return later._replace(**whole)


class RowState(NamedTuple):
    """All that the host keeps of some rows between steps. With it, a row can go on after losing its pages."""

    sequences: Sequences
    length: Array  # [b]: the KV cache's committed entries
    decoder_state: Any


class DecodeState(NamedTuple):
    sequences: Sequences
    cache: KVCache
    decoder_state: Any  # a pytree that only its decoder reads; each leaf leads with the batch axis


class Decoder(Protocol):
    """A decoding algorithm: a frozen dataclass, since it is a static argument of the compiled programs."""

    def room(self, grid: Grid) -> int:
        """How far past a row's `start` one step may write, in the tokens and in the KV cache."""

    def slots(self, grid: Grid) -> int:
        """The slots of a row in its widest pass."""

    def begin(
        self, model: LanguageModel, sequences: Sequences, hidden: Array, params: SamplingParams
    ) -> tuple[Sequences, Any]:
        """The sequences and the decoder's state, from the outputs [b, block size, d] of each prompt's last block."""

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        """Make a pass or two. A finished row must stay as it is."""

    def look_ahead(self, grid: Grid, constraint: Constraint, decoder_state: Any) -> tuple[np.ndarray, Any]:
        """On the host, for one row: its grammar's masks for the next step, and the state for that step."""


def repeat_while(condition: Callable[[T], Array], body: Callable[[T], T], state: T, *, at_most: Array | int) -> T:
    """A bounded `while_loop`. With `at_most=1`, it stands in for `lax.cond`, which would copy the KV cache."""
    return jax.lax.while_loop(
        lambda carry: (carry[0] < at_most) & condition(carry[1]),
        lambda carry: (carry[0] + 1, body(carry[1])),
        (jnp.int32(0), state),
    )[1]


def window(x: Array, first: Array, width: int) -> Array:
    """[b, width, ...]: of each row of x, the slots from its own `first` on."""
    return jax.vmap(lambda row, start: jax.lax.dynamic_slice_in_dim(row, start, width))(x, first)
