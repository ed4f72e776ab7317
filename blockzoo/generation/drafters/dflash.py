"""Drafts from a DFlash, DFlash 2 or DSpark head, whose own layers run before each pass of the base.

Shapes: b rows, k slots, w parents in a row, c candidates for a slot, d hidden size.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.adapters.dflash import DFlashConfig, stack_of
from blockzoo.adapters.dflash_layers import CandidateSelector, MarkovHead
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences, window
from blockzoo.generation.drafters.base import Drafter, Drafts
from blockzoo.generation.drafters.proposal import Children, Proposal, pick_chain
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class MarkovProposal(Proposal):
    """DSpark's: the parent adds a bias to every logit."""

    markov: MarkovHead
    products: Array  # [b, k, c]: the logits before `transform`, which follows the bias
    transform: Callable[[Array], Array]

    def children(self, slot: Array | int, parents: Array) -> Children:
        previous = self.markov.markov_w1(parents).astype(self.markov.markov_w2.backend.compute_dtype)
        scores = self.transform(self.products[:, slot, None] + self.markov.markov_w2(previous))
        return super().children(slot, parents)._replace(scores=scores)


@dataclass(frozen=True, kw_only=True)
class SelectorProposal(Proposal):
    """DFlash 2's: only a slot's likeliest tokens are candidates, and the selector scores them again for each parent."""

    selector: CandidateSelector
    hidden: Array  # [b, k, d]

    def children(self, slot: Array | int, parents: Array) -> Children:
        scores, token_ids = super().children(slot, parents)
        assert token_ids is not None
        query = self.selector.query(self.hidden[:, slot, None], parents)
        successors = self.selector.successor_codebook(token_ids).astype(jnp.float32)
        return Children(scores + (query[:, :, None] * successors).sum(-1), token_ids)


@dataclass(frozen=True)
class DFlashDrafter(Drafter):
    """Drafts with the layers of the head that is attached to the model. Without prompt lookup, as other engines do."""

    @staticmethod
    def for_head(head: DFlashConfig, base: DecoderConfig) -> "DFlashDrafter":
        """The cost is estimated from the weights that the head reads, taking each of its layers for a base's."""
        layer = 4 * head.hidden_size + 3 * head.intermediate_size  # in rows of the hidden size
        own = head.num_hidden_layers * layer + head.output_size
        cost = own / (base.num_hidden_layers * layer + base.vocab_size)
        return DFlashDrafter(
            head.draft_count, own_slots=head.block_size, own_cost=cost, has_confidence=head.enable_confidence_head
        )

    def fastest(self) -> Self:
        return replace(self, looks_up_prompt=True)

    def draft_ahead(
        self, model: LanguageModel, sequences: Sequences, cache: KVCache, params: SamplingParams
    ) -> tuple[Drafts, KVCache]:
        stack = stack_of(model)
        hidden, cache = self._block(model, sequences, cache)
        tokens = pick_chain(propose(model, hidden), sequences, params, looks_up_prompt=self.looks_up_prompt)
        if (confidence := stack.head.confidence_head) is None:
            return Drafts(tokens), cache
        previous = jnp.concatenate([window(sequences.tokens, sequences.start, 1), tokens[:, :-1]], axis=1)
        return Drafts(tokens, jax.nn.sigmoid(confidence(stack.head.confidence_features(hidden, previous)))), cache

    def propose(self, model: LanguageModel, sequences: Sequences, cache: KVCache) -> tuple[Proposal, KVCache]:
        hidden, cache = self._block(model, sequences, cache)
        return propose(model, hidden), cache

    def _block(self, model: LanguageModel, sequences: Sequences, cache: KVCache) -> tuple[Array, KVCache]:
        """The head's outputs [b, k, d] for the positions after each row's newest token."""
        newest = window(sequences.tokens, sequences.start, 1)
        blocks, cache = stack_of(model).draft(newest, Slots.at(sequences.start[:, None], block_size=1), cache)
        return blocks[:, 0, : self.draft_count], cache


def propose(model: LanguageModel, hidden: Array) -> Proposal:
    """What the model's head makes of one block's outputs [b, k, d]."""
    head = stack_of(model).head
    vocab_size = model.config.vocab_size
    transform = head.config.logit_transform(model.config)
    products = (head.lm_head or model.unembed)(hidden).astype(jnp.float32)
    logits = transform(products)
    if selector := head.candidate_selector:
        logits, best = jax.lax.top_k(logits, head.config.candidate_count)
        candidates = best if head.draft_ids is None else head.draft_ids[best]
        return SelectorProposal(vocab_size, logits, candidates, selector=selector, hidden=hidden)
    token_ids = None if head.draft_ids is None else jnp.broadcast_to(head.draft_ids, (1, *logits.shape[1:]))
    if markov := head.markov_head:
        return MarkovProposal(vocab_size, logits, token_ids, markov=markov, products=products, transform=transform)
    return Proposal(vocab_size, logits, token_ids)
