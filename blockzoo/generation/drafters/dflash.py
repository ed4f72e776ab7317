"""Drafts from a DFlash or DSpark head, whose own layers run before each pass of the base."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jax import Array

from blockzoo.adapters.dflash import DFlashConfig, stack_of
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences, window
from blockzoo.generation.drafters.base import Drafter, pick_in_turn
from blockzoo.generation.drafters.ngram import with_prompt_lookup
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class DFlashDrafter(Drafter):
    """Drafts with the layers of the head that is attached to the model."""

    looks_up_prompt: bool = False  # without it, the drafts are those of other engines

    @staticmethod
    def for_head(head: DFlashConfig, base: DecoderConfig) -> "DFlashDrafter":
        """The cost is estimated from the weights that the head reads, taking each of its layers for a base's."""
        layer = 4 * head.hidden_size + 3 * head.intermediate_size  # in rows of the hidden size
        own = head.num_hidden_layers * layer + (head.draft_vocab_size or head.vocab_size)
        cost = own / (base.num_hidden_layers * layer + base.vocab_size)
        return DFlashDrafter(head.draft_count, own_slots=head.block_size, own_cost=cost)

    def fastest(self) -> Self:
        return replace(self, looks_up_prompt=True)

    def draft_ahead(
        self, model: LanguageModel, sequences: Sequences, cache: KVCache, params: SamplingParams
    ) -> tuple[Array, KVCache]:
        stack = stack_of(model)
        head = stack.head
        start = sequences.start
        anchors = Slots.at(start[:, None], block_size=1)
        hidden, cache = stack.draft(window(sequences.tokens, start, 1), anchors, cache)
        logits = (head.lm_head or model.unembed)(hidden[:, 0, : self.draft_count]).astype(jnp.float32)

        def logits_for(slot: Array, tokens: Array) -> Array:
            own = logits[:, slot]
            if markov := head.markov_head:
                previous = markov.markov_w1(window(tokens, start + slot, 1)[:, 0])
                own += markov.markov_w2(previous.astype(hidden.dtype))
            own = model.config.transform_logits(own)
            if (ids := head.draft_ids) is not None:
                own = jnp.full((len(own), model.config.vocab_size), -jnp.inf).at[:, ids].set(own, unique_indices=True)
            return with_prompt_lookup(own, tokens, start + 1 + slot) if self.looks_up_prompt else own

        return pick_in_turn(logits_for, self.draft_count, sequences, params), cache
