"""Run: carry out a step's plan on the device, which holds only the weights and the KV cache.

All other state is small, and lives on the host in NumPy arrays, so rows can join and leave at no cost.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from blockzoo.generation.decoders.base import Decoder, RowState
from blockzoo.generation.decoders.policy import Policy
from blockzoo.generation.engine import programs
from blockzoo.generation.engine.compiler import Compiler, Program
from blockzoo.generation.engine.job import Inputs, Job
from blockzoo.generation.engine.programs import ModelGraph, Snapshot
from blockzoo.generation.engine.scheduler import Chunk
from blockzoo.generation.engine.sizing import Sizes
from blockzoo.layers.cache.kinds import Addresses, Shapes
from blockzoo.layers.cache.kv_cache import Buffers
from blockzoo.models.decoding_weights import for_decoding
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import HEADS, WHOLE, mesh_of
from blockzoo.sharding.specs import fit_spec


class _Call(NamedTuple):
    program: Program
    arguments: tuple  # after the buffers, if it takes those


class Runner:
    def __init__(self, model: LanguageModel, policy: Policy) -> None:
        self.policy = policy
        self._mesh = mesh_of(model)
        self.load(model)
        self.compiler = Compiler(self.model.backend, self._mesh)
        self.sizes: Sizes | None = None
        self._buffers: Buffers | None = None

    def load(self, model: LanguageModel) -> None:
        """Take these weights. The programs stay, so a later model may differ from the first only in its values."""
        self.model = for_decoding(model)
        graph, state = nnx.split(self.model)
        self._weights, structure = jax.tree.flatten(state)
        self._graph = ModelGraph(graph, structure)

    def unload(self) -> None:
        """Let go of the weights and the KV cache, until the next `load`."""
        del self.model, self._weights
        self._buffers = None

    @property
    def has_buffers(self) -> bool:
        """A call takes the buffers over, so they are lost if it fails or is interrupted."""
        return self._buffers is not None

    def cached_states(self) -> tuple[Shapes, ...]:
        with self.compiler.tracing():
            return programs.cached_states.eval_shape(self._graph, self._weights)

    def allocate(self, sizes: Sizes, *, keeps_pages: bool) -> None:
        """Make the KV cache. If it `keeps_pages`, the old pool becomes the start of the new one."""
        old = self._buffers if keeps_pages else None
        self._buffers = None
        if self.sizes is None or sizes.layout != self.sizes.layout:
            self.compiler.programs.clear()
        self.sizes = sizes
        shapes = sizes.layout.shapes(self.cached_states())
        with self.compiler.tracing():
            self._buffers = jax.tree.map(self._new_buffer, shapes, *([old] if old else []))

    def prefill(self, chunks: Sequence[Chunk]) -> dict[Job, np.ndarray]:
        """Cache the chunks. For each job, returns the outputs [1, block size, d] of the last block that was read."""
        assert self.sizes
        outputs: dict[Job, np.ndarray] = {}
        for first in range(0, len(chunks), self.sizes.chunks_a_pass):
            together = chunks[first : first + self.sizes.chunks_a_pass]
            last, hidden = self._change_cache(self._prefill_call(together))
            for row, (job, start) in enumerate(together):
                outputs[job] = last[row : row + 1]
                if job.scores_prompt:
                    next_ids = job.tokens[None, start + 1 :][:, : self.sizes.chunk]
                    padded = np.pad(next_ids, [(0, 0), (0, self.sizes.chunk - next_ids.shape[1])])
                    program = self.compiler.finished(self.score_program())
                    job.note_scores(start, _on_host(program(self._weights, hidden, np.int32(row), padded)))
        return outputs

    def score_program(self) -> Program:
        """The program that gives the log-probabilities of a prompt's chunk."""
        hidden = self._prefill_call([]).program.results[2]
        next_ids = np.zeros((1, hidden.shape[1]), np.int32)
        return self.compiler.start(programs.score, (), self._graph, self._weights, hidden, np.int32(0), next_ids)

    def begin(self, inputs: Inputs, hidden: np.ndarray) -> RowState:
        call = self._begin_call(inputs, hidden)
        return _on_host(self.compiler.finished(call.program)(*call.arguments))

    def decode(self, decoder: Decoder, inputs: dict[Job, Inputs], batch_size: int, steps: int) -> dict[Job, RowState]:
        batch = _stacked(list(inputs.values()), batch_size)
        (after,) = self._change_cache(self._decode_call(decoder, list(inputs), batch, steps))
        after = after._replace(sequences=batch.state.sequences.updated(after.sequences))
        self.policy.observe(steps, batch.state.decoder_state, after.decoder_state)
        leaves, structure = jax.tree.flatten(after)
        return {
            job: jax.tree.unflatten(structure, [x[row : row + 1] for x in leaves]) for row, job in enumerate(inputs)
        }

    def read_row(self, row: int) -> Snapshot:
        assert self.sizes
        arguments = self._buffers, np.int32(row)
        program = self.compiler.start(programs.read_row, (), self.sizes.layout, *arguments)
        return self.compiler.finished(program)(*arguments)

    def write_row(self, row: int, snapshot: Snapshot) -> None:
        arguments = snapshot, np.int32(row)
        self._change_cache(_Call(self.compiler.start(programs.write_row, (), self._buffers, *arguments), arguments))

    def prepare(self, inputs: Inputs, decoders: list[tuple[Decoder, int]]) -> list[Program]:
        """Start compiling for jobs like this one: the prefill, the first token, and each decoder at its batch size."""
        prefill = self._prefill_call([]).program
        hidden = prefill.results[1]
        begin = self._begin_call(inputs, np.zeros((1, *hidden.shape[1:]), hidden.dtype)).program
        begun = inputs._replace(state=jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), begin.results))
        calls = [self._decode_call(decoder, [], _stacked([begun], size), 0) for decoder, size in decoders]
        return [prefill, begin, *(call.program for call in calls)]

    def _prefill_call(self, chunks: Sequence[Chunk]) -> _Call:
        assert self.sizes
        rows = self.sizes.chunks_a_pass
        width = self.sizes.chunk
        token_ids = np.zeros((rows, width), np.int32)
        firsts, last_block = np.zeros((2, rows), np.int32)
        for row, (job, first) in enumerate(chunks):
            token_ids[row] = job.tokens[first : first + width]
            firsts[row] = first
            last_block[row] = max(min(job.length - first, width) - self.model.grid.block_size, 0)
        arguments = self._weights, self._addresses([chunk.job for chunk in chunks], firsts), token_ids, last_block
        static = self._graph, self.sizes.layout
        return _Call(self.compiler.start(programs.prefill, (), *static, self._buffers, *arguments), arguments)

    def _begin_call(self, inputs: Inputs, hidden: np.ndarray) -> _Call:
        arguments = self._weights, inputs.state.sequences, hidden, inputs.params
        variant = jax.tree.structure(arguments[1:])
        return _Call(
            self.compiler.start(programs.begin, variant, self._graph, self.policy.decoder, *arguments), arguments
        )

    def _decode_call(self, decoder: Decoder, jobs: list[Job], batch: Inputs, steps: int) -> _Call:
        assert self.sizes
        length = batch.state.length
        arguments = self._weights, self._addresses(jobs, length), batch.state, batch.params, np.int32(steps)
        variant: Any = decoder, len(length), jax.tree.structure(batch)
        static = self._graph, self.sizes.layout, decoder
        return _Call(self.compiler.start(programs.decode, variant, *static, self._buffers, *arguments), arguments)

    def _addresses(self, jobs: list[Job], length: Any) -> Addresses:
        """The rows after those of the jobs get no page and no row, so they write nothing."""
        assert self.sizes
        table: Any = np.full((len(length), self.sizes.capacity // self.sizes.page_size), self.sizes.pages, np.int32)
        rows: Any = np.full(len(length), self.sizes.rows, np.int32)
        for index, job in enumerate(jobs):
            table[index, : len(job.pages)] = job.pages
            rows[index] = job.row
        return Addresses(table, rows, length)

    def _change_cache(self, call: _Call) -> tuple:
        """The program's results after the buffers. The first is copied to the host, and any others stay."""
        program = self.compiler.finished(call.program)
        buffers = self._buffers
        self._buffers = None
        buffers, result, *others = program(buffers, *call.arguments)
        result = _on_host(result)  # a failure may show only here
        self._buffers = buffers
        return result, *others

    def _new_buffer(self, like: jax.ShapeDtypeStruct, old: Array | None = None) -> Array:
        sharding = self._mesh and NamedSharding(self._mesh, fit_spec((WHOLE, HEADS), like.shape, self._mesh))
        if old is None:
            return _allocator(self.model.backend.empty, sharding)(like.shape, like.dtype)
        return jax.device_put(jnp.pad(old, [(0, like.shape[0] - len(old)), (0, 0), (0, 0), (0, 0)]), sharding)


@cache
def _allocator(empty: Callable[..., Array], sharding: NamedSharding | None) -> Callable[..., Array]:
    return jax.jit(empty, static_argnums=(0, 1), out_shardings=sharding)


def _on_host(tree: Any) -> Any:
    return jax.tree.map(np.array, jax.device_get(tree))


def _stacked(rows: list[Inputs], size: int) -> Inputs:
    """Inputs of one row each, as a batch of `size`. The rows after them are finished, and ask for no sampling stage."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate([*leaves, np.zeros((size - len(leaves), *leaves[0].shape[1:]), leaves[0].dtype)])

    batch = jax.tree.map(stack, *rows)
    for factor in (batch.params.repetition_penalty, batch.params.top_p):
        if factor is not None:
            factor[len(rows) :] = 1
    return batch
