"""What the loss, evaluation and the checks need of a model, whoever built it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.layers.moe import Routing
from blockzoo.models.config import DecoderConfig
from blockzoo.ops.cross_entropy import Scores, score
from blockzoo.ops.matmul import project


class ModelOutput(NamedTuple):
    hidden: Array  # [batch, length, hidden_size], after the final norm
    stored: tuple[tuple[Array, ...], ...]  # the new layers of the cache
    routing: dict[int, Routing]  # by layer, for those with experts


class Model(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.diffusion: DiffusionSettings | None = None
        self.draft_slots = 0  # in a canvas of its draft head, if it has one
        self.compute_dtype = "float32"
        self.origin: Hashable = None  # the loader's record of the checkpoint, with its tokenizer

    def __call__(self, token_ids: ArrayLike) -> Array:
        """Logits [batch, length, vocab]: causal, or block-causal for a diffusion model."""
        token_ids = self._checked(token_ids)
        position = jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape)
        return self.logits(self.run(token_ids, Slots.at(position, self.grid.block_size)).hidden)

    def run(self, token_ids: Array, slots: Slots) -> ModelOutput:
        raise NotImplementedError

    @property
    def unembedding(self) -> Array:
        """[vocab, hidden_size]"""
        raise NotImplementedError

    def logits(self, hidden: Array) -> Array:
        return project(hidden, self.unembedding).astype(jnp.float32)

    def score(self, aligned: Array, targets: Array, weights: Array) -> Scores:
        return score(aligned, self.unembedding, targets, weights)

    @property
    def grid(self) -> Grid:
        return grid_of(self.diffusion)

    def _checked(self, token_ids: ArrayLike) -> Array:
        traced = isinstance(token_ids, jax.core.Tracer)
        ids: Any = token_ids if traced else np.asarray(token_ids)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise BlockzooError(f"Token ids must be integers of shape [batch, length], not {ids.dtype} {ids.shape}.")
        if not traced and (ids.min() < 0 or ids.max() >= self.config.vocab_size):
            raise BlockzooError(f"A token id is outside the vocabulary. Use 0 to {self.config.vocab_size - 1}.")
        return jnp.asarray(ids)
