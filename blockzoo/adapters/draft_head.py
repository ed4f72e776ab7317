"""The draft head: mask embeddings, and adapters that act on canvas slots only. Clean tokens see just the base model."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.adapters.lora import Adapter, LowRank, linear_layers_by_path
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache.base import Cache
from blockzoo.layers.linear import AbsorbedLinear, Embedding, Linear, extend
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.language_model import LanguageModel


class CanvasLinear(Linear):
    """A frozen linear layer, with an adapter that acts on canvas slots only."""

    def __init__(self, base: Linear, adapter: LowRank) -> None:
        self.weight = base.weight
        self.bias = base.bias
        self.backend = base.backend
        self.adapter = adapter
        self.canvas_slots = 0  # how many slots at the end of a pass are canvas slots

    def __call__(self, x: Array) -> Array:
        y = super().__call__(x)
        length = x.shape[-2]
        if not self.canvas_slots:
            return y
        return y + jnp.where(np.arange(length)[:, None] >= length - self.canvas_slots, self.adapter(x), 0)


class CanvasEmbedding(Embedding):
    """A frozen embedding with a trained mask for each slot of a canvas. Their ids follow those of the vocabulary."""

    masks: Adapter

    def __call__(self, token_ids: Array) -> Array:
        slot = token_ids - self.weight.shape[0]
        return jnp.where((slot >= 0)[..., None], self.masks[jnp.maximum(slot, 0)], super().__call__(token_ids))


def add_draft_head(model: LanguageModel, *, slots: int, rank: int, alpha: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for parent, name, linear in linear_layers_by_path(model).values():
        if not isinstance(linear, AbsorbedLinear):  # its adapter would also act on the cached clean tokens
            setattr(parent, name, CanvasLinear(linear, LowRank(linear, rank, alpha, rng)))
    embedding = extend(model.model.embed_tokens, CanvasEmbedding)
    embedding.masks = Adapter(jnp.tile(jnp.mean(embedding.weight[...], axis=0, dtype=jnp.float32), (slots, 1)))


def draft_slots_of(model: LanguageModel) -> int:
    """The slots in a canvas of the model's draft head."""
    embedding = model.model.embed_tokens
    assert isinstance(embedding, CanvasEmbedding)
    return embedding.masks.shape[0]


def run_with_canvases(model: LanguageModel, clean_ids: Array, slots: Slots, cache: Cache, size: int) -> ModelOutput:
    """A pass over clean_ids [batch, n] and then over whole canvases of `size`, which take up the rest of `slots`."""
    rows = len(clean_ids)
    canvas_slots = slots.position.shape[1] - clean_ids.shape[1]
    masks = model.config.vocab_size + np.arange(canvas_slots, dtype=np.int32) % size
    drafting = nnx.clone(model)
    drafting.set_attributes(canvas_slots=canvas_slots)
    return drafting.run(jnp.concatenate([clean_ids, np.tile(masks, (rows, 1))], axis=1), slots, cache)
