"""What the speculative decoder needs of a drafter. Shapes: b rows, k drafts, v vocabulary."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences
from blockzoo.generation.sampling import SamplingParams, penalise, sample
from blockzoo.layers.cache import KVCache
from blockzoo.layers.decoder import ModelOutput
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class Drafter(ABC):
    """A source of guesses. Whatever it guesses, the output stays the model's own. By default it needs no pass."""

    draft_count: int

    @property
    def canvas_size(self) -> int:
        """The slots of a canvas that the model's own pass computes for it, if it drafts that way."""
        return 0

    def initial_state(self, sequences: Sequences) -> Any:
        """A pytree that is handed from one call of `draft` to the next."""
        return ()

    def run(self, model: LanguageModel, token_ids: Array, slots: Slots, cache: KVCache) -> ModelOutput:
        """The model's pass. Any slots after those of `token_ids` are whole canvases, whose inputs the drafter adds."""
        return model.run(token_ids, slots, cache)

    @abstractmethod
    def draft(
        self, state: Any, sequences: Sequences, canvas_logits: Array, params: SamplingParams
    ) -> tuple[Array, Any]:
        """Drafts [b, k] for the positions after each row's `start`, and the new state.

        `canvas_logits` is [b, canvas_size, v].
        """


def sample_from(first: Array, logits: Array, sequences: Sequences, params: SamplingParams) -> Array:
    """Tokens [b, n] for the positions from `first` [b] on, with the penalty and random numbers of plain decoding.

    The penalty counts all tokens before a position, so `sequences.tokens` must hold the drafts before it too.
    Drafts that are sampled this way often equal the model's choice, since both get the same noise.
    """
    position = first[:, None] + jnp.arange(logits.shape[1])
    is_seen = jnp.arange(sequences.tokens.shape[1]) < position[..., None]
    logits = penalise(params, logits, sequences.tokens, is_seen)
    return sample(params, logits, draw=position - sequences.prompt_length[:, None])
