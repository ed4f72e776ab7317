"""Made-up examples, and the logits that training and sampling give for them."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from flax import nnx

from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import Batch, Segment, collate
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example
from blockzoo.generation.decoders.block import run_next
from blockzoo.layers.cache.base import NO_CACHE
from blockzoo.layers.cache.kv_cache import KVCache
from blockzoo.layers.stack import apply_layer
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.objectives.predictions import aligned_outputs


class Probe:
    """A chat of random tokens with two answers. Both start inside a block, and the first ends inside one."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.builder = BlockDiffusion().rows_for(model.diffusion) if model.diffusion else RowBuilder()
        self._graph, self._state = nnx.split(model.without_origin())
        size = model.grid.block_size
        unit = size * -(-3 // size)  # whole blocks, and at least 3 tokens
        self.answers = ((unit + 1, 3 * unit + 1), (4 * unit - 1, 5 * unit))
        rng = np.random.default_rng(0)
        self.token_ids = rng.integers(model.config.vocab_size, size=5 * unit)
        self.neighbour = self.builder.lay_out(Example(self.changed(self.token_ids[: unit + 2]), ((1, unit + 2),)), rng)
        self.segment = self.laid_out(self.token_ids)
        self.length = len(self.segment["token_ids"])
        self.row_length = self.length + len(self.neighbour["token_ids"]) + 3

    def changed(self, token_ids: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
        """Other token ids, where `where` is true."""
        vocab_size = self.model.config.vocab_size
        return np.where(where, (token_ids + vocab_size // 3 + 1) % vocab_size, token_ids)

    def laid_out(self, token_ids: np.ndarray) -> Segment:
        """The chat's segment for these tokens, with the same noise every time."""
        return self.builder.lay_out(Example(token_ids, self.answers), np.random.default_rng(1))

    def batch(self, *segments: Segment, padding: int = 0) -> Batch:
        return collate([segments], 1, self.row_length + padding)

    def training_logits(self, batch: Batch) -> np.ndarray:
        """[slots, vocab]: for each slot of the one row, the logits that would score its token."""
        return np.asarray(_training_logits(self._graph, self._state, batch))[0]

    def plain_logits(self, token_ids: np.ndarray) -> np.ndarray:
        """[length, vocab]: the logits of an ordinary forward pass over whole blocks."""
        return np.asarray(forward_logits(self._graph, self._state, self._padded(token_ids)))[0, : len(token_ids)]

    def sampling_logits(self, token_ids: np.ndarray) -> np.ndarray:
        """`plain_logits` as decoding gets them: a block a pass, through a cache that first held other tokens."""
        size = self.model.grid.block_size
        tokens = self._padded(token_ids)
        run = partial(_next_logits, self._graph, self._state)
        assert isinstance(self.model, LanguageModel)
        _, cache = run(self.changed(tokens), self.model.allocate_cache(*tokens.shape), accepts=False)
        blocks = []
        for start in range(0, len(token_ids), size):
            logits, cache = run(tokens[:, start : start + size], cache, accepts=True)
            blocks.append(logits[0])
        return np.concatenate(blocks)

    def window_outputs(self) -> Iterator[np.ndarray]:
        """For each layer with a window, [3, size]: its output as it is, and after a change before and in the window.

        Positions are data, so three slots reach across a window of any size.
        """
        model = self.model
        rng = np.random.default_rng(0)
        assert isinstance(model, LanguageModel)
        x = np.tile(rng.standard_normal((3, model.config.hidden_size), np.float32), (3, 1, 1))
        x[1, 0], x[2, 1] = -x[1, 0], -x[2, 1]
        states: list[dict] = [{} for _ in x]  # by input and by layer, since a layer may attend to an earlier one's
        for index, (layer, window) in enumerate(zip(model.model.layers, model.model.windows, strict=True)):
            if window and window > 1:
                slots = Slots.at(jax.numpy.array([[0, 1, window]]), model.grid.block_size)
                run = partial(apply_layer, model.backend, window, *nnx.split(layer))
                outputs = []
                for row, earlier in zip(jax.numpy.asarray(x[:, None]), states, strict=True):
                    extra = model.model.extra_inputs(slots.example, row, NO_CACHE)(index, earlier)
                    output, _, earlier[index] = run(row, slots, slots, NO_CACHE, extra)
                    outputs.append(output[0, -1])
                yield np.stack(outputs)

    def _padded(self, token_ids: np.ndarray) -> np.ndarray:
        return np.pad(token_ids, (0, len(self.token_ids) - len(token_ids)))[None].astype(np.int32)


@partial(jax.jit, static_argnums=0)
def _training_logits(graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> jax.Array:
    model = nnx.merge(graph, state)
    return model.logits(aligned_outputs(model, batch)[0])


@partial(jax.jit, static_argnums=0)
def forward_logits(graph: nnx.GraphDef, state: nnx.State, token_ids: jax.Array) -> jax.Array:
    return nnx.merge(graph, state)(token_ids)


@partial(jax.jit, static_argnums=0)
def _next_logits(
    graph: nnx.GraphDef, state: nnx.State, tokens: jax.Array, cache: KVCache, accepts: bool
) -> tuple[jax.Array, KVCache]:
    model = nnx.merge(graph, state)
    output = run_next(model, tokens, cache)
    return model.logits(output.hidden), output.cache.commit(jax.numpy.full(tokens.shape, accepts))
