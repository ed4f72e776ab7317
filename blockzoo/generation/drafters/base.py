"""What the speculative decoder needs of a drafter. Shapes: b rows, k drafts, v vocabulary."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences
from blockzoo.generation.sampling.sampler import SamplingParams, penalise, restrict, sample
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel

if TYPE_CHECKING:
    from blockzoo.generation.drafters.proposal import Proposal


class Drafts(NamedTuple):
    tokens: Array  # [b, k]
    confidence: Array | None = None  # [b, k]: each one's chance of being accepted, if all before it are


@dataclass(frozen=True)
class Drafter:
    """A source of draft tokens. Whatever it guesses, the output stays the model's own.

    A subclass either drafts from the model's own pass (`draft`), or has layers of its own (`draft_ahead`). This class
    itself never drafts: with it, a decoder verifies only the tokens that a grammar forces.
    """

    draft_count: int
    _: KW_ONLY
    own_slots: int = 0  # that its own layers run on, before each pass of the model
    own_cost: float = 0.0  # of those layers, as a share of the model's pass
    has_confidence: bool = False  # its `draft_ahead` gives that
    looks_up_prompt: bool = False  # it favours the tokens that followed the same n-gram earlier

    @property
    def canvas_size(self) -> int:
        """The slots of a canvas that the model's own pass computes for this drafter."""
        return 0

    def fastest(self) -> Self:
        """The drafter with any aid that is left out under a named schedule, or while its acceptance is measured."""
        return self

    def initial_state(self, sequences: Sequences) -> Any:
        """A pytree that is handed from one call of `draft` to the next."""
        return ()

    def run(self, model: LanguageModel, token_ids: Array, slots: Slots, cache: KVCache) -> ModelOutput:
        """The model's pass. Any slots after those of `token_ids` are whole canvases, whose inputs the drafter adds."""
        return model.run(token_ids, slots, cache)

    def draft(
        self, state: Any, sequences: Sequences, canvas_logits: Array, params: SamplingParams
    ) -> tuple[Array, Any]:
        """Drafts [b, k] for the positions after each row's `start`, and the new state.

        `canvas_logits` is [b, canvas_size, v].
        """
        raise NotImplementedError

    def draft_ahead(
        self, model: LanguageModel, sequences: Sequences, cache: KVCache, params: SamplingParams
    ) -> tuple[Drafts, KVCache]:
        """Drafts from the drafter's own layers, for the positions after each row's `start`, and the cache."""
        raise NotImplementedError

    def propose(self, model: LanguageModel, sequences: Sequences, cache: KVCache) -> tuple["Proposal", KVCache]:
        """For a tree: the scores from which `draft_ahead` picks, and the cache."""
        raise NotImplementedError


def sample_from(first: Array, logits: Array, sequences: Sequences, params: SamplingParams) -> Array:
    """Tokens [b, n] for the positions from `first` [b] on, with the penalty and random numbers of plain decoding.

    The penalty counts all tokens before a position, so `sequences.tokens` must hold the drafts before it too.
    Drafts that are sampled this way often equal the model's choice, since both get the same noise.
    """
    position = first[:, None] + jnp.arange(logits.shape[1])
    is_seen = jnp.arange(sequences.tokens.shape[1]) < position[..., None]
    logits = penalise(params, restrict(params, logits, position), sequences.tokens, is_seen, sequences.prompt_length)
    return sample(params, logits, draw=position - sequences.prompt_length[:, None])
