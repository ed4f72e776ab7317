"""The stack of layers that every family shares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.layers.attention import View
from blockzoo.layers.linear import Embedding, Linear, RMSNorm
from blockzoo.layers.moe import MixtureOfExperts, Routing
from blockzoo.models.base import Model, Pass
from blockzoo.models.config import DecoderConfig
from blockzoo.sharding.placement import ROWS, SLOTS, constrain, on_cpu


class Cache(NamedTuple):
    keys: Slots  # [batch, capacity]: what each place in the cache stands for
    write_at: Array | None = None  # [batch]; None puts the new slots after the stored ones
    layers: tuple[tuple[Array, ...], ...] = ()  # the first pass allocates these

    def stored(self, layer: int) -> tuple[Array, ...]:
        return self.layers[layer] if self.layers else ()


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, *, self_attn: Callable[[Array, View], Array], mlp: Any) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        x = constrain(x + self.self_attn(self.input_layernorm(x), view), ROWS, SLOTS)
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


class LanguageModel(Model):
    def __init__(self, config: DecoderConfig, layers: list[DecoderLayer]) -> None:
        super().__init__(config)
        self.model = Decoder(config, layers)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.rematerialise = False  # compute each layer again in the backward pass, instead of storing its insides
        self.kernel = "xla"

    def run(self, token_ids: Array, slots: Slots, cache: Cache | None = None) -> Pass:
        x = constrain(self.model.embed_tokens(token_ids).astype(self.compute_dtype), ROWS, SLOTS)
        apply = _rematerialised_layer if self.rematerialise else _apply_layer
        stored, routing = [], {}
        for index, layer in enumerate(self.model.layers):
            sight = (slots, slots) if cache is None else (slots, cache.keys, cache.write_at, cache.stored(index))
            x, routed, kept = apply(self.kernel, *nnx.split(layer), x, sight)
            stored.append(kept)
            if routed is not None:
                routing[index] = routed
        return Pass(self.model.norm(x), tuple(stored), routing)

    @property
    def unembedding(self) -> Array:
        """A tied head is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix


@partial(jax.jit, static_argnums=(0, 1))
def _apply_layer(
    kernel: str, graph: nnx.GraphDef, state: nnx.State, x: Array, sight: tuple
) -> tuple[Array, Routing | None, tuple]:
    """Under its own `jit`, each kind of layer is traced once, however deep the model. XLA inlines the calls."""
    view = replace(View(*sight), kernel=kernel)
    x, routing = nnx.merge(graph, state)(x, view)
    return constrain(x, ROWS, SLOTS), routing, view.stored or ()


@partial(jax.jit, static_argnums=(0, 1))
def _rematerialised_layer(kernel: str, graph: nnx.GraphDef, state: nnx.State, x: Array, sight: tuple) -> tuple:
    layer = jax.checkpoint(partial(_apply_layer, kernel, graph))
    if not on_cpu():
        return layer(state, x, sight)
    # The CPU's compiler drops the barrier that holds the second run of a layer back, and then makes all of them early,
    # which saves nothing. It cannot move work out of a branch, so the layer goes into one that is always taken.
    shapes = jax.eval_shape(layer, state, x, sight)
    never = lambda *_: jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)  # noqa: E731
    return jax.lax.cond(sight[0].position.max() >= 0, layer, never, state, x, sight)
