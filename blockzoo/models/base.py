"""What the loss, evaluation and the checks need of a model, whoever built it."""

from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.layers.base import BackendLayer
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.config import DecoderConfig
from blockzoo.ops.backend import Backend
from blockzoo.ops.cross_entropy import Scores, cross_entropy
from blockzoo.ops.matmul import precision_for


class Model(BackendLayer):
    """A model, fully configured when it is constructed. The `with_` methods give copies that share its arrays.

    A subclass makes its layers first, and calls `__init__` last, so that they get the backend.
    """

    def __init__(
        self, config: DecoderConfig, diffusion: DiffusionSettings | None, origin: Hashable, backend: Backend
    ) -> None:
        self.config = config
        self.diffusion = diffusion
        self.origin = origin  # the metadata of its checkpoint, with the tokenizer
        self.set_backend(backend)

    def __call__(self, token_ids: ArrayLike) -> Array:
        """Logits [batch, length, vocab]: causal, or block-causal for a diffusion model."""
        token_ids = self._checked(token_ids)
        position = jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape)
        return self.logits(self.run(token_ids, Slots.at(position, self.grid.block_size)).hidden)

    def run(self, token_ids: Array, slots: Slots) -> ModelOutput:
        """One pass over token_ids [batch, length]. `slots` gives their positions, and says who attends to whom."""
        raise NotImplementedError

    @property
    def unembedding(self) -> Array:
        """The output matrix, [vocab, hidden_size]."""
        raise NotImplementedError

    def logits(self, hidden: Array) -> Array:
        return self.config.transform_logits(self.unembed(hidden))

    def unembed(self, hidden: Array) -> Array:
        """The logits before the family's own transform."""
        return self.backend.matmul(hidden, self.unembedding).astype(jnp.float32)

    def logits_by_token(self, hidden: Array) -> Array:
        """The logits as [vocab, batch, length], for losses. As in `score`, they are not rounded to the compute type."""
        with precision_for(hidden.dtype):
            table = self.unembedding.astype(hidden.dtype)
            logits = jnp.einsum("vd,bld->vbl", table, hidden, preferred_element_type=jnp.float32)
        return self.config.transform_logits(logits)

    def score(self, aligned: Array, targets: Array, weights: Array) -> Scores:
        """The weighted cross-entropy of hidden states that stand at the slots whose tokens they predict."""
        return cross_entropy(aligned, self.unembedding, targets, weights, self.backend, self.config.transform_logits)

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, with `encode`, `decode` and `stop_ids`."""
        if self.origin is None:
            raise BlockzooError(
                "Inside a training step, a model has no tokenizer. Encode what a loss needs beforehand."
            )
        return self.origin.model_tokenizer  # type: ignore[attr-defined]

    @property
    def grid(self) -> Grid:
        return grid_of(self.diffusion)

    def with_backend(self, backend: Backend) -> Self:
        model = nnx.clone(self)
        model.set_backend(backend)
        return model

    def with_diffusion(self, diffusion: DiffusionSettings | None) -> Self:
        model = nnx.clone(self)
        model.diffusion = diffusion
        return model

    def without_origin(self) -> Self:
        """A copy for `jit`. Without an origin to compare, models with the same config share their programs."""
        model = nnx.clone(self)
        model.origin = None
        return model

    def set_backend(self, backend: Backend) -> None:
        for _, module in nnx.iter_modules(self):
            if isinstance(module, BackendLayer):
                module.backend = backend

    def _checked(self, token_ids: ArrayLike) -> Array:
        traced = isinstance(token_ids, jax.core.Tracer)
        try:
            ids: Any = token_ids if traced else np.asarray(token_ids)
        except ValueError:
            raise BlockzooError("The rows of token ids differ in length. Pad them to [batch, length].") from None
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise BlockzooError(f"Token ids must be integers of shape [batch, length], not {ids.dtype} {ids.shape}.")
        if not traced and (ids.min() < 0 or ids.max() >= self.config.vocab_size):
            raise BlockzooError(f"A token id is outside the vocabulary. Use 0 to {self.config.vocab_size - 1}.")
        self.config.require_rope_for(ids.shape[1], "The input")
        return jnp.asarray(ids)
