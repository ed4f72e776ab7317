"""The engine's compiled programs. Those that change the KV cache take over its buffers, and return them first."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.generation.decoders.base import Decoder, DecodeState, RowState, Sequences, repeat_while, window
from blockzoo.generation.decoders.block import run_next
from blockzoo.generation.engine.sizing import MAX_NEW_TOKENS
from blockzoo.generation.sampling.logprobs import Ranked
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.cache.base import States
from blockzoo.layers.cache.kinds import Addresses
from blockzoo.layers.cache.kv_cache import Buffers, CacheLayout, KVCache
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import HEADS, WHOLE
from blockzoo.sharding.specs import constrain

Snapshot = dict[int, States]  # one row's part of the buffers, for the layers whose state belongs to a row


class ModelGraph(NamedTuple):
    """A model without its weights. Those go into a program as a flat list, which is quickest to pass."""

    graph: nnx.GraphDef
    structure: Any

    def filled(self, weights: list[Array]) -> LanguageModel:
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, weights))


@partial(jax.jit, static_argnums=0)
def cached_states(graph: ModelGraph, weights: list[Array]) -> Buffers:
    """What each layer caches, for its shapes. Under `jit`, those are traced once for all engines of a model."""
    return jax.tree.map(jnp.zeros_like, graph.filled(weights).cached_states())


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def prefill(
    graph: ModelGraph,
    layout: CacheLayout,
    buffers: Buffers,
    weights: list[Array],
    addresses: Addresses,
    token_ids: Array,
    last_block: Array,
) -> tuple[Buffers, Array, Array]:
    """Cache chunks of prompts, one in each row. Returns the outputs of each row's last block, and of all slots.

    `last_block` is the slot at which that block starts. The slots after it are padding.
    """
    model = graph.filled(weights)
    in_chunks = layout._replace(size=layout.size._replace(has_chunks=True))
    is_real = jnp.arange(token_ids.shape[1]) < last_block[:, None] + model.grid.block_size
    output = run_next(model, token_ids, KVCache(in_chunks, buffers, addresses), is_real)
    last = window(output.hidden, last_block, model.grid.block_size)
    return _by_head(output.cache.layers), constrain(last), constrain(output.hidden)


@partial(jax.jit, static_argnums=0)
def score(graph: ModelGraph, weights: list[Array], hidden: Array, row: Array, next_ids: Array) -> Ranked:
    """The log-probabilities of a prompt's tokens, from the outputs of one row of `prefill`."""
    return jax.tree.map(constrain, Ranked.of(next_ids, graph.filled(weights).logits(hidden[row][None])))


@partial(jax.jit, static_argnums=(0, 1))
def begin(
    graph: ModelGraph,
    decoder: Decoder,
    weights: list[Array],
    sequences: Sequences,
    hidden: Array,
    params: SamplingParams,
) -> RowState:
    """An answer's first tokens, from the outputs of its prompt's last block."""
    begun, decoder_state = decoder.begin(graph.filled(weights), sequences, hidden, params)
    return jax.tree.map(constrain, RowState(begun, sequences.start, decoder_state))


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def decode(
    graph: ModelGraph,
    layout: CacheLayout,
    decoder: Decoder,
    buffers: Buffers,
    weights: list[Array],
    addresses: Addresses,
    rows: RowState,
    params: SamplingParams,
    steps: Array,
) -> tuple[Buffers, RowState]:
    """Up to `steps` steps, or until a row finishes. Of the tokens, only a window with the new ones is returned."""
    model = graph.filled(weights)
    before = rows.sequences
    running = before.unfinished

    def goes_on(state: DecodeState) -> Array:
        now = state.sequences
        return ((now.unfinished == running) & (now.start - before.start <= MAX_NEW_TOKENS)).all()

    state = DecodeState(before, KVCache(layout, buffers, addresses), rows.decoder_state)
    state = repeat_while(goes_on, partial(decoder.step, model, params=params), state, at_most=steps)
    new = state.sequences.cut(before.start, MAX_NEW_TOKENS + 1 + decoder.room(model.grid))
    after = RowState(new, state.cache.length, state.decoder_state)
    return _by_head(state.cache.layers), jax.tree.map(constrain, after)  # on a mesh, every host gets all rows


@partial(jax.jit, static_argnums=0)
def read_row(layout: CacheLayout, buffers: Buffers, row: Array) -> Snapshot:
    def part(buffer: Array) -> Array:
        size = len(buffer) // layout.size.rows
        return jax.lax.dynamic_slice_in_dim(buffer, row * size, size)

    return _by_head({index: jax.tree.map(part, buffers[index]) for index in layout.row_layers})


@partial(jax.jit, donate_argnums=0)
def write_row(buffers: Buffers, snapshot: Snapshot, row: Array) -> tuple[Buffers, None]:
    def written(buffer: Array, part: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(buffer, part, row * len(part), axis=0)

    layers = (jax.tree.map(written, old, snapshot[i]) if i in snapshot else old for i, old in enumerate(buffers))
    return _by_head(tuple(layers)), None


def _by_head(buffers: Any) -> Any:
    """On a mesh, the buffers stay split by head, as the next program was compiled for."""
    return jax.tree.map(lambda buffer: constrain(buffer, WHOLE, HEADS), buffers)
