"""The language model that every family builds: a stack of its own layers, and an output matrix."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache import NO_CACHE, Cache, KVCache, PrefixCache
from blockzoo.layers.decoder import DecoderLayer, LayerStack, ModelOutput
from blockzoo.layers.linear import Linear
from blockzoo.layers.narrow import NarrowParam, as_stored
from blockzoo.models.base import Model
from blockzoo.models.config import DecoderConfig
from blockzoo.ops.backend import Backend


class LanguageModel(Model):
    def __init__(
        self,
        config: DecoderConfig,
        layers: list[DecoderLayer],
        diffusion: DiffusionSettings | None,
        origin: Hashable,
        backend: Backend,
    ) -> None:
        self.model = LayerStack(config, layers)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        super().__init__(config, diffusion, origin, backend)

    def run(self, token_ids: Array, slots: Slots, cache: Cache = NO_CACHE) -> ModelOutput:
        return self.model(token_ids, slots, cache)

    @property
    def unembedding(self) -> Array:
        """A tied output matrix is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix

    def logits(self, hidden: Array) -> Array:
        weight = (self.lm_head or self.model.embed_tokens).weight
        if isinstance(weight, NarrowParam):
            return self.backend.matmul(hidden, as_stored(weight)).astype(jnp.float32)
        return super().logits(hidden)

    def allocate_cache(self, batch_size: int, capacity: int) -> KVCache:
        """An empty KV cache. A traced pass shows what each layer stores, so no family has to declare it."""

        def stored_by_a_pass() -> Any:
            first = jnp.zeros((1, 1), jnp.int32)
            return self.model(first, Slots.at(first, block_size=1), PrefixCache()).cache.layers

        return KVCache.allocate(jax.eval_shape(stored_by_a_pass), batch_size, capacity)

    def convert_to_diffusion(self, config: DecoderConfig, diffusion: DiffusionSettings, origin: Hashable) -> None:
        """Become a diffusion model, in place. This is the only change of a model's settings.

        The vocabulary may grow for the mask token. If that token is unused so far, its row was never trained, so it is
        set to the mean embedding. That happens once.
        """
        for table in (self.model.embed_tokens.weight, *([self.lm_head.weight] if self.lm_head else [])):
            table.set_value(with_rows(table[...], config.vocab_size))
        if diffusion.fresh_mask_token:
            self.initialise_token(diffusion.mask_token_id)
        self.config, self.origin = config, origin
        self.diffusion = dataclasses.replace(diffusion, fresh_mask_token=False)

    def initialise_token(self, token_id: int) -> None:
        """Set an unused token's embedding to the mean one, in place."""
        embedding = self.model.embed_tokens.weight
        embedding[...] = embedding[...].at[token_id].set(_mean_row(embedding[...]))


def with_rows(table: Any, rows: int) -> Any:
    """A table [vocab, size], grown to this many rows. The new ones hold its mean."""
    if len(table) == rows:
        return table
    return jnp.concatenate([table, jnp.tile(_mean_row(table), (rows - len(table), 1))])


def _mean_row(table: Any) -> Array:
    return jnp.mean(table, axis=0, dtype=jnp.float32).astype(table.dtype)
