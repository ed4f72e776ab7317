"""The stack of layers that every family shares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import PADDING
from blockzoo.layers.attention import View
from blockzoo.layers.linear import Embedding
from blockzoo.layers.moe import MixtureOfExperts, Routing
from blockzoo.layers.norms import RMSNorm
from blockzoo.ops.backend import on_cpu
from blockzoo.sharding.mesh import ROWS, SLOTS
from blockzoo.sharding.specs import constrain


class StackConfig(Protocol):
    """The part of a model's config that the layers around attention read."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def rms_norm_eps(self) -> float: ...


class DecoderLayer(nnx.Module):
    def __init__(self, config: StackConfig, *, self_attn: Callable[[Array, View], Array], mlp: Any) -> None:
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


class LayerStack(nnx.Module):
    def __init__(self, config: StackConfig, layers: list[DecoderLayer]) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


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
