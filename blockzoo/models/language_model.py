"""The language model that every family builds: a stack of its own layers, and an output matrix."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import Slots
from blockzoo.layers.base import LowPrecisionParam, as_stored
from blockzoo.layers.cache.base import NO_CACHE, Cache, ConcatCache
from blockzoo.layers.cache.kinds import Addresses, CacheSize, Shapes
from blockzoo.layers.cache.kv_cache import CacheLayout, KVCache
from blockzoo.layers.linear import Linear
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.base import Model
from blockzoo.models.config import DecoderConfig
from blockzoo.ops.backend import Backend
from blockzoo.ops.quantized import Int8Weight, to_int8


class LanguageModel(Model):
    def __init__(
        self,
        config: DecoderConfig,
        layers: list[nnx.Module],
        diffusion: DiffusionSettings | None,
        origin: Hashable,
        backend: Backend,
    ) -> None:
        self.model = config.make_stack(layers)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        super().__init__(config, diffusion, origin, backend)

    def run(self, token_ids: Array, slots: Slots, cache: Cache = NO_CACHE) -> ModelOutput:
        return self.model(token_ids, slots, cache)

    @property
    def unembedding(self) -> Array:
        """The output matrix. A tied one is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix

    def unembed(self, hidden: Array) -> Array:
        weight = (self.lm_head or self.model.embed_tokens).weight
        if isinstance(weight, LowPrecisionParam):
            return self.backend.matmul(hidden, as_stored(weight)).astype(jnp.float32)
        return super().unembed(hidden)

    @property
    def page_size(self) -> int:
        """The slots in a page of the KV cache. A page holds whole blocks, so its states depend on no later token."""
        return math.lcm(self.backend.page_size, self.grid.block_size)

    def cached_states(self) -> tuple[Shapes, ...]:
        """What each layer caches for one token. A traced pass shows that, so no family has to declare it."""

        def stored_by_a_pass() -> Any:
            first = jnp.zeros((1, 1), jnp.int32)
            return self.model(first, Slots.at(first, block_size=1), ConcatCache()).cache.layers

        return jax.eval_shape(stored_by_a_pass)

    def allocate_cache(self, rows: int, length: int) -> KVCache:
        """An empty KV cache outside an engine, in which each row has pages of its own for `length` entries."""
        count = math.ceil(length / self.page_size)
        size = CacheSize(rows, count * self.page_size, rows * count, self.page_size, overhang=length)
        layout = CacheLayout.fit(self.model.cache_kinds, size)
        buffers = jax.tree.map(jnp.zeros_like, layout.shapes(self.cached_states()))
        table = jnp.arange(rows * count).reshape(rows, count)
        return KVCache(layout, buffers, Addresses(table, jnp.arange(rows), jnp.zeros(rows, jnp.int32)))

    def convert_to_diffusion(self, config: DecoderConfig, diffusion: DiffusionSettings, origin: Hashable) -> None:
        """Become a diffusion model, in place. This is the only change of a model's settings.

        The vocabulary may grow for the mask token. If that token is unused so far, its row was never trained, so it is
        set to the mean embedding. That happens once.
        """
        for table in (self.model.embed_tokens.weight, *([self.lm_head.weight] if self.lm_head else [])):
            if table.shape[0] != config.vocab_size:
                table.set_value(with_rows(table[...], config.vocab_size))
        if diffusion.fresh_mask_token:
            self.initialise_token(diffusion.mask_token_id)
        self.config = config
        self.origin = origin
        self.diffusion = dataclasses.replace(diffusion, fresh_mask_token=False)

    def initialise_token(self, token_id: int) -> None:
        """Set an unused token's embedding to the mean one, in place."""
        embedding = self.model.embed_tokens.weight
        table = embedding[...]
        table = table.at[token_id].set(_mean_row(table))
        embedding.set_value(to_int8(table) if isinstance(as_stored(embedding), Int8Weight) else table)


def with_rows(table: Any, rows: int) -> Any:
    """A table [vocab, size], grown to this many rows. The new ones hold its mean."""
    if len(table) == rows:
        return table
    return jnp.concatenate([table, jnp.tile(_mean_row(table), (rows - len(table), 1))])


def _mean_row(table: Any) -> Array:
    return jnp.mean(table, axis=0, dtype=jnp.float32).astype(table.dtype)
