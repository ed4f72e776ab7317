"""What a drafter knows of the next positions, before any token is picked, and how a chain of drafts is picked from it.

Shapes: b rows, k slots, w parents in a row, c candidates for a slot, v vocabulary.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.generation.decoders.base import Sequences, window
from blockzoo.generation.drafters.base import sample_from
from blockzoo.generation.drafters.ngram import with_prompt_lookup
from blockzoo.generation.sampling.sampler import SamplingParams


class Children(NamedTuple):
    """The tokens that may follow some parents. A softmax of a parent's scores gives the drafter's probabilities."""

    scores: Array  # [b, w, c]
    token_ids: Array | None  # broadcasts to the scores; None if they are those of all tokens, in order

    def by_token(self, vocab_size: int) -> Array:
        """The scores as [b, w, v], with minus infinity for a token that is no candidate."""
        if self.token_ids is None:
            return self.scores
        excluded = jnp.full((*self.scores.shape[:2], vocab_size), -jnp.inf)
        token_ids = jnp.broadcast_to(self.token_ids, self.scores.shape)
        return jnp.put_along_axis(excluded, token_ids, self.scores, axis=-1, inplace=False)


@dataclass(frozen=True)
class Proposal:
    """Scores for the positions after each row's newest token. In this class, they do not depend on the parent."""

    vocab_size: int
    logits: Array  # [b, k, c]: of each slot, whatever comes before it
    token_ids: Array | None = None  # [b or 1, k, c]: the token of each logit, unless they are all, in order

    def children(self, slot: Array | int, parents: Array) -> Children:
        """The candidates for a slot, after each of the tokens `parents` [b, w]. Slot 0 follows the newest token."""
        scores = jnp.repeat(self.logits[:, slot, None], parents.shape[1], axis=1)
        return Children(scores, None if self.token_ids is None else self.token_ids[:, slot, None])


def pick_chain(proposal: Proposal, sequences: Sequences, params: SamplingParams, *, looks_up_prompt: bool) -> Array:
    """Drafts [b, k], from left to right. Each is a child of the one before."""
    first = sequences.start + 1
    rows = jnp.arange(len(first))
    count = proposal.logits.shape[1]

    def add_draft(slot: Array, tokens: Array) -> Array:
        position = first + slot
        logits = proposal.children(slot, window(tokens, position - 1, 1)).by_token(proposal.vocab_size)[:, 0]
        if looks_up_prompt:
            logits = with_prompt_lookup(logits, tokens, position)
        draft = sample_from(position, logits[:, None], sequences._replace(tokens=tokens), params)
        return tokens.at[rows, position].set(jnp.maximum(draft[:, 0], 0))  # any token serves for a failed draft

    return window(jax.lax.fori_loop(0, count, add_draft, sequences.tokens), first, count)
