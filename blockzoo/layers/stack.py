"""The decoder layer, and the stack of them that every family shares."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import PADDING, Slots
from blockzoo.layers.attention import View
from blockzoo.layers.base import BackendLayer
from blockzoo.layers.cache.base import Cache, LayerCache, States
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.pages import PagedLayer
from blockzoo.layers.linear import Embedding
from blockzoo.layers.moe import MixtureOfExperts, Routing
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.scan_group import ScanGroup
from blockzoo.ops.backend import Backend
from blockzoo.ops.matmul import precision_for
from blockzoo.ops.residuals import PRODUCTS_ONLY
from blockzoo.sharding.mesh import ROWS, SLOTS
from blockzoo.sharding.specs import constrain


class StackConfig(Protocol):
    """The part of a model's config that the stack and the layers around attention read."""

    @property
    def hidden_size(self) -> int: ...
    @property
    def rms_norm_eps(self) -> float: ...
    def make_embedding(self) -> Embedding: ...
    def make_final_norm(self) -> Any: ...
    def window_of(self, index: int) -> int | None: ...
    def cache_of(self, index: int) -> CacheKind: ...


class ModelOutput(NamedTuple):
    hidden: Array  # [batch, length, hidden_size], after the final norm
    cache: Any  # of the kind that the pass was given, with the pass's slots written to it
    routing: dict[int, Routing]  # by layer, for those with experts
    tapped: tuple[Array, ...] = ()  # the outputs of the layers that were asked for


class _Result(NamedTuple):
    output: Any  # the layer's output, if a draft head taps any layer
    routing: Routing | None
    states: States


class DecoderLayer(nnx.Module):
    def __init__(self, config: StackConfig, *, self_attn: Callable[[Array, View], Array], mlp: Any) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = mlp

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        x = constrain(x + self.self_attn(self.input_layernorm(x), view), ROWS, SLOTS)
        y, routing = feed_forward(self.mlp, self.post_attention_layernorm(x), view)
        return x + y, routing


def feed_forward(mlp: Any, x: Array, view: View) -> tuple[Array, Routing | None]:
    """The output of an MLP or of a mixture of experts, and how the latter routed."""
    return mlp(x, view.queries.example != PADDING) if isinstance(mlp, MixtureOfExperts) else (mlp(x), None)


class LayerStack(BackendLayer):
    """The embedding, the decoder layers and the final norm: what Hugging Face stores under `model.`.

    A family whose layers share states or take inputs of their own returns a subclass from its config's `make_stack`.
    """

    scan_group: ScanGroup | None = None  # only inside a training step

    def __init__(self, config: StackConfig, layers: list[Any]) -> None:
        self.embed_tokens = config.make_embedding()
        self.layers = nnx.List(layers)
        self.norm = config.make_final_norm()
        self.windows = tuple(map(config.window_of, range(len(layers))))
        self.cache_kinds = tuple(map(config.cache_of, range(len(layers))))

    def __call__(self, token_ids: Array, slots: Slots, cache: Cache, taps: tuple[int, ...] = ()) -> ModelOutput:
        """One pass through all layers. `taps` are the layers whose outputs a draft head reads."""
        x = constrain(self.embed_tokens(token_ids).astype(self.backend.compute_dtype), ROWS, SLOTS)
        x = jnp.where((slots.example == PADDING)[..., None], 0, x)  # decoding's kernels skip zeros at a pass's end
        apply = _apply_layer_with_remat if self.backend.remat else apply_layer
        keys = cache.keys(slots)
        results: dict[int, _Result] = {}
        extra_of = self.extra_inputs(token_ids, x, cache)

        def inputs_of(index: int) -> tuple[LayerCache, Any]:
            return cache.layer(index), extra_of(index, {i: result.states for i, result in results.items()})

        def run(index: int, x: Array, weights: nnx.State, inputs: tuple) -> tuple[Array, _Result]:
            graph = nnx.graphdef(self.layers[index])
            x, routing, states = apply(self.backend, self.windows[index], graph, weights, x, slots, keys, *inputs)
            return x, _Result(x if taps else None, routing, states)

        for index, layer in enumerate(self.layers):
            if self.scan_group and index == self.scan_group.first:
                x, by_layer = self._scan(self.scan_group, run, x, inputs_of)
                results |= by_layer
            elif index not in results:
                x, results[index] = run(index, x, nnx.state(layer), inputs_of(index))
        ordered = [results[index] for index in range(len(self.layers))]
        routing = {index: result.routing for index, result in enumerate(ordered) if result.routing is not None}
        after = cache.after(slots, tuple(result.states for result in ordered))
        return ModelOutput(self.norm(x), after, routing, tuple(ordered[index].output for index in taps))

    def extra_inputs(self, token_ids: Array, embedded: Array, cache: Cache) -> Callable[[int, dict[int, States]], Any]:
        """A function from a layer's index, and the states of the layers before it, to its `View.extra`."""
        return lambda index, states: None

    def _scan(self, group: ScanGroup, run: Callable, x: Array, inputs_of: Callable) -> tuple[Array, dict[int, _Result]]:
        def turn(x: Array, inputs: dict[int, tuple]) -> tuple[Array, dict[int, _Result]]:
            results = {}
            for leader in group.leaders:
                x, results[leader] = run(leader, x, *inputs[leader])
            return x, results

        def stacked_inputs(leader: int) -> tuple:
            inputs = map(inputs_of, group.members(leader))
            return nnx.state(self.layers[leader]), jax.tree.map(lambda *parts: jnp.stack(parts), *inputs)

        x, stacked = jax.lax.scan(turn, x, {leader: stacked_inputs(leader) for leader in group.leaders})
        return x, {
            index: jax.tree.map(itemgetter(number), stacked[leader])
            for leader in group.leaders
            for number, index in enumerate(group.members(leader))
        }


@partial(jax.jit, static_argnums=(0, 1, 2))
def apply_layer(
    backend: Backend,
    window: int | None,
    graph: nnx.GraphDef,
    weights: nnx.State,
    x: Array,
    queries: Slots,
    keys: Slots,
    cache: LayerCache,
    extra: Any = None,
) -> tuple[Array, Routing | None, States]:
    """Runs one layer. Under this `jit`, a deep model traces each kind of layer only once. XLA inlines the calls."""

    def run(weights: nnx.State, x: Array, queries: Slots, keys: Slots, cache: LayerCache, extra: Any) -> tuple:
        view = View(queries, cache.held(keys, x.shape[1]), cache, backend, window, extra=extra)
        with precision_for(x.dtype):
            result = nnx.merge(graph, weights)(x, view)
        x, routing = result if isinstance(result, tuple) else (result, None)
        return constrain(x, ROWS, SLOTS), routing, view.cache.states

    if backend.keeps_products_only and not backend.remat and not isinstance(cache, PagedLayer):
        run = jax.checkpoint(run, policy=PRODUCTS_ONLY, prevent_cse=False)
    return run(weights, x, queries, keys, cache, extra)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _apply_layer_with_remat(backend: Backend, window: int | None, graph: nnx.GraphDef, *inputs: Any) -> tuple:
    """`apply_layer`, which the backward pass computes again."""
    layer = jax.checkpoint(partial(apply_layer, backend, window, graph))
    _, _, queries, *_ = inputs
    if not backend.remat_needs_branch:
        return layer(*inputs)
    # The CPU's compiler drops the barrier that delays a layer's recomputation, and then recomputes all layers early,
    # which saves no memory. It cannot move work out of a branch, so the layer goes into one that is always taken.
    shapes = jax.eval_shape(layer, *inputs)
    never = lambda *_: jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)  # noqa: E731
    return jax.lax.cond(queries.position.max() >= 0, layer, never, *inputs)
