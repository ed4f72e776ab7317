"""The draft head: mask embeddings, and adapters that act on canvas slots only. Clean tokens see just the base model."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.adapters.lora import Adapter, LowRank, linear_layers
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache import Cache
from blockzoo.layers.linear import AbsorbedLinear, Embedding, Linear
from blockzoo.models.language_model import LanguageModel


class CanvasLinear(Linear):
    def __init__(self, base: Linear, adapter: LowRank) -> None:
        self.weight, self.bias, self.adapter = base.weight, base.bias, adapter
        self.canvas_slots = 0  # the last ones of a pass

    def __call__(self, x: Array) -> Array:
        y, length = super().__call__(x), x.shape[-2]
        if not self.canvas_slots:
            return y
        return y + jnp.where(np.arange(length)[:, None] >= length - self.canvas_slots, self.adapter(x), 0)


class CanvasEmbedding(Embedding):
    """The ids just past the vocabulary are the masks, one for each slot of a canvas."""

    def __init__(self, base: Embedding, slots: int) -> None:
        self.weight = base.weight
        self.masks = Adapter(jnp.tile(jnp.mean(base.weight[...], axis=0, dtype=jnp.float32), (slots, 1)))

    def __call__(self, token_ids: Array) -> Array:
        slot = token_ids - self.weight.shape[0]
        return jnp.where((slot >= 0)[..., None], self.masks[jnp.maximum(slot, 0)], super().__call__(token_ids))


def add_draft_head(model: LanguageModel, *, slots: int, rank: int, alpha: float, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for parent, name, linear in linear_layers(model):
        if not isinstance(linear, AbsorbedLinear):  # that one also acts on the clean tokens that a canvas sees
            setattr(parent, name, CanvasLinear(linear, LowRank(linear, rank, alpha, rng)))
    model.model.embed_tokens = CanvasEmbedding(model.model.embed_tokens, slots)
    model.draft_slots = slots


def run_with_canvases(
    model: LanguageModel, clean_ids: Array, slots: Slots, cache: Cache
) -> tuple[Array, tuple[tuple[Array, ...], ...]]:
    """The outputs and the new cache of a pass. The slots after those of clean_ids [batch, n] are whole canvases."""
    rows, canvas_slots = len(clean_ids), slots.position.shape[1] - clean_ids.shape[1]
    masks = model.config.vocab_size + np.arange(canvas_slots, dtype=np.int32) % model.draft_slots
    drafter = nnx.clone(model)
    drafter.set_attributes(canvas_slots=canvas_slots)
    result = drafter.run(jnp.concatenate([clean_ids, np.tile(masks, (rows, 1))], axis=1), slots, cache)
    return result.hidden, result.stored
