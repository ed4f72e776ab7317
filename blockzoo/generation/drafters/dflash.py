"""Drafts from a DFlash or DSpark head, whose own layers run before each pass of the base."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from blockzoo.adapters.dflash import DFlashConfig, stack_of
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences, window
from blockzoo.generation.drafters.base import SeparateDrafter, pick_in_turn
from blockzoo.generation.sampling import SamplingParams
from blockzoo.layers.cache import KVCache
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class DFlashDrafter(SeparateDrafter):
    """It decodes with a model that has the head attached. As in other engines, it adds no prompt lookup."""

    @staticmethod
    def for_head(head: DFlashConfig, base: DecoderConfig) -> "DFlashDrafter":
        """Its cost is estimated from the weights that it reads, taking each of its layers for one of the base's."""
        layer = 4 * head.hidden_size + 3 * head.intermediate_size  # in rows of the hidden size
        own = head.num_hidden_layers * layer + (head.draft_vocab_size or head.vocab_size)
        return DFlashDrafter(
            head.draft_count, head.block_size, own / (base.num_hidden_layers * layer + base.vocab_size)
        )

    def draft_ahead(
        self, model: LanguageModel, sequences: Sequences, cache: KVCache, params: SamplingParams
    ) -> tuple[Array, KVCache]:
        stack, start = stack_of(model), sequences.start
        head, anchors = stack.head, Slots.at(start[:, None], block_size=1)
        hidden, cache = stack.draft(window(sequences.tokens, start, 1), anchors, cache.trim(start))
        logits = (head.lm_head or model.logits)(hidden[:, 0, : self.draft_count]).astype(jnp.float32)

        def logits_for(slot: Array, tokens: Array) -> Array:
            own = logits[:, slot]
            if markov := head.markov_head:
                previous = markov.markov_w1(window(tokens, start + slot, 1)[:, 0])
                own += markov.markov_w2(previous.astype(hidden.dtype))
            if (ids := head.draft_ids) is None:
                return own
            return jnp.full((len(own), model.config.vocab_size), -jnp.inf).at[:, ids].set(own, unique_indices=True)

        return pick_in_turn(logits_for, self.draft_count, sequences, params), cache
