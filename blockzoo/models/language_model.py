"""The language model that every family builds: a stack of its own layers, and an output matrix."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache import NO_CACHE, Cache, ConcatCache, KVCache
from blockzoo.layers.linear import Linear
from blockzoo.layers.low_precision import LowPrecisionParam, as_stored
from blockzoo.layers.stack import LayerStack, ModelOutput
from blockzoo.models.base import Model
from blockzoo.models.config import DecoderConfig
from blockzoo.ops.backend import Backend

_RING_MULTIPLE = 32  # the native kernel reads this many keys at once


class LanguageModel(Model):
    def __init__(
        self,
        config: DecoderConfig,
        layers: list[nnx.Module],
        diffusion: DiffusionSettings | None,
        origin: Hashable,
        backend: Backend,
    ) -> None:
        windows = tuple(map(config.window_of, range(len(layers))))
        self.model = LayerStack(config.make_embedding(), layers, config.make_final_norm(), windows)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        super().__init__(config, diffusion, origin, backend)

    def run(self, token_ids: Array, slots: Slots, cache: Cache = NO_CACHE) -> ModelOutput:
        return self.model(token_ids, slots, cache)

    @property
    def unembedding(self) -> Array:
        """A tied output matrix is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix

    def unembed(self, hidden: Array) -> Array:
        weight = (self.lm_head or self.model.embed_tokens).weight
        if isinstance(weight, LowPrecisionParam):
            return self.backend.matmul(hidden, as_stored(weight)).astype(jnp.float32)
        return super().unembed(hidden)

    def allocate_cache(self, batch_size: int, capacity: int, overhang: int | None = None) -> KVCache:
        """An empty KV cache. A traced pass shows what each layer stores, so no family has to declare it.

        `overhang` is the most entries that are ever written from a pass's start on, by it or by an earlier pass.
        A layer with a window then keeps only that many more than its window.
        """

        def stored_by_a_pass() -> Any:
            first = jnp.zeros((1, 1), jnp.int32)
            return self.model(first, Slots.at(first, block_size=1), ConcatCache()).cache.layers

        needed = (window + overhang if window and overhang else capacity for window in self.model.windows)
        sizes = [size + -size % _RING_MULTIPLE for size in needed]
        return KVCache.allocate(jax.eval_shape(stored_by_a_pass), batch_size, capacity, sizes)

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
