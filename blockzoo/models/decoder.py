"""The stack of layers that every family shares."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.errors import BlockzooError
from blockzoo.models.attention import View
from blockzoo.models.config import DecoderConfig
from blockzoo.models.layers import Embedding, Linear, RMSNorm, project
from blockzoo.models.moe import MixtureOfExperts, Routing


class Cache(NamedTuple):
    keys: Slots  # [batch, capacity]: what each place in the cache stands for
    write_at: Array  # [batch]
    layers: tuple[tuple[Array, ...], ...] = ()  # the first pass allocates these

    def stored(self, layer: int) -> tuple[Array, ...]:
        return self.layers[layer] if self.layers else ()


class Pass(NamedTuple):
    hidden: Array  # [batch, length, hidden_size], after the final norm
    stored: tuple[tuple[Array, ...], ...]  # the new `Cache.layers`
    routing: dict[int, Routing]  # by layer, for those with experts


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, *, self_attn: Callable[[Array, View], Array], mlp: Any) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        x = x + self.self_attn(self.input_layernorm(x), view)
        normed = self.post_attention_layernorm(x)
        if isinstance(self.mlp, MixtureOfExperts):
            y, routing = self.mlp(normed, view.queries.example != PADDING)
            return x + y, routing
        return x + self.mlp(normed), None


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, layers: list[DecoderLayer]) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class LanguageModel(nnx.Module):
    def __init__(self, config: DecoderConfig, layers: list[DecoderLayer]) -> None:
        self.config = config
        self.model = Decoder(config, layers)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.diffusion: DiffusionSettings | None = None
        self.compute_dtype = "float32"
        self.rematerialise = False  # compute each layer again in the backward pass, instead of storing its insides
        self.origin: Hashable = None  # whatever the loader needs to write the model out again

    def __call__(self, token_ids: ArrayLike) -> Array:
        """Logits [batch, length, vocab]: causal, or block-causal for a diffusion model."""
        token_ids = self._checked(token_ids)
        position = jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape)
        return self.logits(self.run(token_ids, Slots.at(position, self.grid.block_size)).hidden)

    def run(self, token_ids: Array, slots: Slots, cache: Cache | None = None) -> Pass:
        x = self.model.embed_tokens(token_ids).astype(self.compute_dtype)
        stored, routing = [], {}
        for index, layer in enumerate(self.model.layers):
            sight = (slots, slots) if cache is None else (slots, cache.keys, cache.write_at, cache.stored(index))
            apply = _rematerialised_layer if self.rematerialise and cache is None else _apply_layer
            x, routed, kept = apply(*nnx.split(layer), x, sight)
            stored.append(kept)
            if routed is not None:
                routing[index] = routed
        return Pass(self.model.norm(x), tuple(stored), routing)

    def logits(self, hidden: Array) -> Array:
        return project(hidden, self.unembedding).astype(jnp.float32)

    @property
    def unembedding(self) -> Array:
        """[vocab, hidden_size]. A tied head is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix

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


@partial(jax.jit, static_argnums=0)
def _apply_layer(graph: nnx.GraphDef, state: nnx.State, x: Array, sight: tuple) -> tuple[Array, Routing | None, tuple]:
    """Under its own `jit`, each kind of layer is traced once, however deep the model. XLA inlines the calls."""
    view = View(*sight)
    x, routing = nnx.merge(graph, state)(x, view)
    return x, routing, view.stored


_rematerialised_layer = jax.checkpoint(_apply_layer, static_argnums=(0,))
