"""Drafts from canvases that are part of the model's own pass: those of a draft head, or of a joint model."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from blockzoo.adapters.draft_head import run_with_canvases
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.base import Sequences
from blockzoo.generation.drafters.base import Drafter
from blockzoo.generation.drafters.proposal import Proposal, pick_chain
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True)
class CanvasDrafter(Drafter):
    looks_up_prompt: bool = field(default=True, kw_only=True)

    @property
    def canvas_size(self) -> int:
        return self.draft_count

    def draft(
        self, state: Any, sequences: Sequences, canvas_logits: Array, params: SamplingParams
    ) -> tuple[Array, Any]:
        proposal = Proposal(canvas_logits.shape[-1], canvas_logits)
        return pick_chain(proposal, sequences, params, looks_up_prompt=self.looks_up_prompt), state


@dataclass(frozen=True)
class HeadDrafter(CanvasDrafter):
    """Drafts with the adapter head that is attached to the model."""

    def run(self, model: LanguageModel, token_ids: Array, slots: Slots, cache: KVCache) -> ModelOutput:
        return run_with_canvases(model, token_ids, slots, cache, self.canvas_size)


@dataclass(frozen=True)
class SelfDrafter(CanvasDrafter):
    """A joint model's own weights fill in canvases of its mask token."""

    mask_token_id: int

    def run(self, model: LanguageModel, token_ids: Array, slots: Slots, cache: KVCache) -> ModelOutput:
        masks = slots.position.shape[1] - token_ids.shape[1]
        return model.run(jnp.pad(token_ids, [(0, 0), (0, masks)], constant_values=self.mask_token_id), slots, cache)
