"""The device's side of the engine: the weights, the KV cache's buffers, and the programs that run on them.

All other state is small, and lives on the host in NumPy arrays, so rows can join and leave at no cost.
"""

import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding

from blockzoo.generation.decoders.base import Decoder, DecodeState, Sequences, repeat_while, window
from blockzoo.generation.decoders.block import prefill_chunk, run_window
from blockzoo.generation.engine.page_pool import Page
from blockzoo.generation.planner import Planner
from blockzoo.generation.sampling.sampler import SamplingParams
from blockzoo.layers.cache import KVCache, States
from blockzoo.models.decoding_weights import for_decoding
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import HEADS, ROWS, mesh_of, use_mesh
from blockzoo.sharding.specs import constrain, fit_spec

Buffers = tuple[States, ...]

_MAX_NEW_TOKENS = 64  # a call takes no further step once a row has more, which bounds what goes back to the host


class Progress(NamedTuple):
    """What a step changes in some rows, besides the cache."""

    sequences: Sequences
    own: Any  # the decoder's


class _Blank(NamedTuple):
    """A model without its weights. Those go into a program as a flat list, which is quickest to pass."""

    graph: nnx.GraphDef
    structure: Any

    def filled(self, weights: list[Array]) -> LanguageModel:
        return nnx.merge(self.graph, jax.tree.unflatten(self.structure, weights))


class Runner:
    def __init__(self, model: LanguageModel, decoder: Decoder) -> None:
        self.decoder, self._mesh = decoder, mesh_of(model)
        self.planner: Planner | None = None  # if there is one, it picks other schedules than the decoder's
        self.load(model)
        self.page_size = prefill_chunk(self.model)
        self._reach = decoder.widest_pass(model) + model.grid.block_size  # no step has written further past a start
        self.rows = self.capacity = 0
        self._buffers: Buffers | None = None
        self._ring = 0  # the entries of the shortest buffer
        self.programs: dict[Hashable, Future[jax.stages.Compiled]] = {}  # for the present buffers
        self._results: dict[Hashable, Any] = {}  # their shapes
        self.compiling_seconds = 0.0

    def load(self, model: LanguageModel) -> None:
        """Take these weights. The programs stay, so a later model may differ from the first only in its values."""
        self.model = for_decoding(model)
        graph, state = nnx.split(self.model)
        self._weights, structure = jax.tree.flatten(state)
        self._blank = _Blank(graph, structure)

    def unload(self) -> None:
        """Let go of the weights and the KV cache, until the next `load`."""
        del self.model, self._weights
        self._buffers = None

    def buffer_shapes(self, rows: int, capacity: int) -> Buffers:
        started = time.perf_counter()
        with use_mesh(self._mesh):
            shapes = _empty.eval_shape(self._blank, rows, capacity, self.page_size + self._reach, self._weights)
        self.compiling_seconds += time.perf_counter() - started
        return shapes

    def allocate(self, rows: int, capacity: int) -> None:
        self._buffers, shapes = None, self.buffer_shapes(rows, capacity)
        if (rows, capacity) != (self.rows, self.capacity):
            self.rows, self.capacity, self.programs = rows, capacity, {}

        def zeros(like: Any) -> Array:
            sharding = self._mesh and NamedSharding(self._mesh, fit_spec((ROWS, HEADS), like.shape, self._mesh))
            return jnp.zeros(like.shape, like.dtype, device=sharding)

        self._buffers = jax.tree.map(zeros, shapes)
        self._ring = min((states[0].shape[3] for states in shapes if states), default=capacity)

    @property
    def has_buffers(self) -> bool:
        """A call takes them over, so they are lost if it is interrupted."""
        return self._buffers is not None

    def prefill(self, row: int, first: int, sequences: Sequences, params: SamplingParams) -> Progress:
        """Cache a page of a prompt, from position `first` on. The result counts only after the last page."""
        arguments = *_place(row, first), sequences, params
        return self._call(_prefill, (self.decoder, self._blank), self._weights, *arguments)

    def steps(
        self, decoder: Decoder, rows: np.ndarray, progress: Progress, params: SamplingParams, count: int
    ) -> Progress:
        """Up to `count` steps, or until a row finishes. Of the tokens, only the new ones come back to the host."""
        after = self._call(_steps, (decoder, self._blank), self._weights, rows, progress, params, np.int32(count))
        return after._replace(sequences=progress.sequences.updated(after.sequences))

    def prepare(
        self, decoders: list[tuple[Decoder, int]], sequences: Sequences, params: SamplingParams, *, waits: bool
    ) -> None:
        """Compile side by side, for rows like this one: the prefill, and the steps of each decoder and batch size."""
        index = np.zeros(1, np.int32)
        key = self._compile(_prefill, (self.decoder, self._blank), self._weights, index, index, sequences, params)
        for decoder, size in decoders:
            batch = jax.tree.map(
                lambda x, size=size: np.zeros((size, *x.shape[1:]), x.dtype), (index, self._results[key], params)
            )
            self._compile(_steps, (decoder, self._blank), self._weights, *batch, np.int32(0))
        for key in self.programs if waits else ():
            self._compiled(key)

    def holds(self, first: int, start: int) -> bool:
        """Whether a row whose next pass begins at `start` still has its entries from `first` on, in every layer."""
        return self._ring == self.capacity or first >= start + self._reach - self._ring

    def read_page(self, row: int, first: int) -> Page:
        return self._call(_read_page, (self.capacity, self.page_size), *_place(row, first), to_host=False)

    def write_page(self, row: int, first: int, page: Page) -> None:
        self._call(_write_page, (self.capacity,), *_place(row, first), page)

    def clear(self, row: int) -> None:
        """After NaN. Attention weighs hidden entries by zero, so it would reach the row's next request."""
        self._call(_clear, (), np.int32(row))

    def _call(self, function: Any, static: tuple, *arguments: Any, to_host: bool = True) -> Any:
        program = self._compiled(self._compile(function, static, *arguments))
        buffers, self._buffers = self._buffers, None
        self._buffers, result = program(buffers, *arguments)
        return jax.tree.map(np.array, jax.device_get(result)) if to_host else result

    def _compile(self, function: Any, static: tuple, *arguments: Any) -> Hashable:
        """Start compiling a program, unless that was done. Returns its key, which has the batch size."""
        leaves, structure = jax.tree.flatten([x for x in arguments if x is not self._weights])
        key = function, static[:1], structure, np.shape(leaves[0])
        if key not in self.programs:
            started, pool = time.perf_counter(), ThreadPoolExecutor()
            with use_mesh(self._mesh):
                lowered = function.lower(*static, self._buffers, *arguments)
            self.programs[key] = pool.submit(self.model.backend.compile_decoding, lowered)
            self._results[key] = lowered.out_info[1]
            pool.shutdown(wait=False)
            self.compiling_seconds += time.perf_counter() - started
        return key

    def _compiled(self, key: Hashable) -> Callable[..., Any]:
        started, program = time.perf_counter(), self.programs[key].result()
        self.compiling_seconds += time.perf_counter() - started
        return program


def _place(row: int, first: int) -> tuple[np.ndarray, np.ndarray]:
    return np.array([row], np.int32), np.array([first], np.int32)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _empty(blank: _Blank, rows: int, capacity: int, overhang: int, weights: list[Array]) -> Buffers:
    return blank.filled(weights).allocate_cache(rows, capacity, overhang).layers


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _prefill(
    decoder: Decoder,
    blank: _Blank,
    buffers: Buffers,
    weights: list[Array],
    rows: Array,
    first: Array,
    sequences: Sequences,
    params: SamplingParams,
) -> tuple[Buffers, Progress]:
    """Prompts go through a page at a time, so no prompt's length is compiled in."""
    model = blank.filled(weights)
    size, width = model.grid.block_size, prefill_chunk(model)
    cache = KVCache.over(buffers, rows, sequences.tokens.shape[1], size)
    output = run_window(model, sequences.tokens, cache, first, width)
    last_block = window(output.hidden, jnp.maximum(sequences.start - size - first, 0), size)
    begin = jax.jit(lambda: Progress(*decoder.begin(model, sequences, last_block, params)))
    skip = partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), begin.eval_shape())
    return _sharded(output.cache.layers, jax.lax.cond((first + width >= sequences.start).any(), begin, skip))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _steps(
    decoder: Decoder,
    blank: _Blank,
    buffers: Buffers,
    weights: list[Array],
    rows: Array,
    progress: Progress,
    params: SamplingParams,
    count: Array,
) -> tuple[Buffers, Progress]:
    model, before = blank.filled(weights), progress.sequences
    running = before.unfinished

    def goes_on(state: DecodeState) -> Array:
        now = state.sequences
        return ((now.unfinished == running) & (now.start - before.start <= _MAX_NEW_TOKENS)).all()

    cache = KVCache.over(buffers, rows, before.tokens.shape[1], model.grid.block_size)
    step = partial(decoder.step, model, params=params)
    state = repeat_while(goes_on, step, DecodeState(before, cache, progress.own), at_most=count)
    new = state.sequences.cut(before.start, _MAX_NEW_TOKENS + 1 + decoder.room_after_end(model))
    return _sharded(state.cache.layers, Progress(new, state.own))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _read_page(capacity: int, width: int, buffers: Buffers, rows: Array, first: Array) -> tuple[Buffers, Page]:
    cache = KVCache.over(buffers, rows, capacity, 1).trim(first)
    return _split(buffers), _split(
        tuple(states and cache.layer(index).read(width) for index, states in enumerate(buffers))
    )


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write_page(capacity: int, buffers: Buffers, rows: Array, first: Array, page: Page) -> tuple[Buffers, None]:
    cache = KVCache.over(buffers, rows, capacity, 1).trim(first)
    return _split(tuple(new and cache.layer(index).update(new)[0].states for index, new in enumerate(page))), None


@partial(jax.jit, donate_argnums=0)
def _clear(buffers: Buffers, row: Array) -> tuple[Buffers, None]:
    return _split(jax.tree.map(lambda buffer: buffer.at[row].set(0), buffers)), None


def _sharded(buffers: Buffers, progress: Progress) -> tuple[Buffers, Progress]:
    """On a mesh, every host gets the whole progress."""
    return _split(buffers), jax.tree.map(constrain, progress)


def _split(buffers: Buffers) -> Buffers:
    """On a mesh, by row and by head, as the next program was compiled for."""
    return jax.tree.map(lambda buffer: constrain(buffer, ROWS, HEADS), buffers)
