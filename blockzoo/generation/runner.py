"""Compile a decoder's prefill and step, and run them over one batch of requests."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.generation.decoders.base import Decoder, DecodeState, Sequences, repeat_while
from blockzoo.generation.decoders.block import prefill_chunk
from blockzoo.generation.request import Request
from blockzoo.generation.sampling import SamplingParams
from blockzoo.models.decoding_weights import for_decoding
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import SamplingOptions
from blockzoo.sharding.mesh import mesh_of, use_mesh
from blockzoo.sharding.specs import constrain

_STEPS_PER_CALL = 32  # Python sees Ctrl-C only between calls
_NO_TOKEN = -1
_IDLE = Request(prompt=[], new_tokens=0, number=0, options=SamplingOptions())  # fills up a short batch


class Snapshot(NamedTuple):
    sequences: Sequences  # in NumPy arrays
    seconds: float  # spent in the compiled programs so far


class Programs(NamedTuple):
    prefill: jax.stages.Compiled
    steps: Future[jax.stages.Compiled]  # it may still be compiling while the first token is shown


class Runner:
    def __init__(self, model: LanguageModel, decoder: Decoder, stop_ids: Sequence[int]) -> None:
        self.decoder, self._mesh = decoder, mesh_of(model)
        self._stop_ids = [*stop_ids, *[_NO_TOKEN] * (-len(stop_ids) % 4)]  # padded, so that few shapes compile
        self._model = for_decoding(model)
        self._graph, self._weights = nnx.split(self._model)
        self._programs: dict[tuple[int, ...], Programs] = {}  # by batch size and capacity
        self.counters: dict[str, np.ndarray] = {}  # the decoder's, summed over all finished batches

    def decode(self, requests: Sequence[Request], batch_size: int, *, streams: bool = False) -> Iterator[Snapshot]:
        """The sequences after the prefill, and then after every few steps, or after each one if it `streams`."""
        # A conversation grows with every turn. It gets more room than it needs, so that it is compiled for less often.
        steps_per_call, multiple = (1, 512) if streams else (_STEPS_PER_CALL, 128 if batch_size == 1 else 64)
        sequences, params = self.inputs([*requests, *[_IDLE] * (batch_size - len(requests))], multiple)
        programs = self.compile(sequences, params)
        if not streams:  # compiling must not share the cores with a timed batch
            programs.steps.result()
        seconds, started = 0.0, time.perf_counter()
        state = programs.prefill(self._weights, sequences, params)
        while True:
            sequences = jax.tree.map(np.array, state.sequences)  # copies, since the next call reuses the memory
            seconds += time.perf_counter() - started
            if not sequences.unfinished.any():
                for name, counts in self.decoder.counters(state).items():
                    self.counters[name] = self.counters.get(name, 0) + np.asarray(counts).sum(axis=0)
                yield Snapshot(sequences, seconds)
                return
            yield Snapshot(sequences, seconds)
            steps = programs.steps.result()
            started = time.perf_counter()
            state = steps(self._weights, state, params, np.int32(steps_per_call))

    def inputs(self, requests: Sequence[Request], multiple: int) -> tuple[Sequences, SamplingParams]:
        """What the prefill takes. The capacity is rounded up to at least a `multiple`, so that few shapes compile."""
        model, chunk = self._model, prefill_chunk(self._model)
        lengths = np.array([len(request.prompt) for request in requests], np.int32)
        ends = lengths + np.array([request.new_tokens for request in requests], np.int32)
        starts = lengths - lengths % model.grid.block_size
        needed = max(int(ends.max()) + self.decoder.room_after_end(model), _round_up(int(starts.max()), chunk))
        capacity = _round_up(needed, max(multiple, chunk, 1 << max(needed.bit_length() - 3, 0)))
        tokens = np.full((len(requests), capacity), model.diffusion.mask_token_id if model.diffusion else 0, np.int32)
        for row, request in enumerate(requests):
            tokens[row, : len(request.prompt)] = request.prompt
        fields: dict[str, Any] = {
            "tokens": tokens,
            "is_open": np.arange(capacity) >= lengths[:, None],
            "start": starts,
            "end": ends,
            "prompt_length": lengths,
            "stop_ids": np.tile(np.array(self._stop_ids, np.int32), (len(requests), 1)),
            "forwards": np.zeros_like(ends),
        }
        options, numbers = [request.options for request in requests], [request.number for request in requests]
        return Sequences(**fields), SamplingParams.of(options, numbers)

    def compile(self, sequences: Sequences, params: SamplingParams) -> Programs:
        """Both programs are compiled ahead of their first call, side by side, so that the clock can leave that out."""
        shape = sequences.tokens.shape
        if shape not in self._programs:
            pool, arguments = ThreadPoolExecutor(), (self.decoder, self._graph, self._weights)
            compile_program = self._model.backend.compile_decoding
            with use_mesh(self._mesh):
                lowered = _prefill.lower(*arguments, sequences, params)
                prefill = pool.submit(compile_program, lowered)
                # On a mesh, only the compiler knows how the cache is split. Elsewhere, neither program has to wait.
                state = prefill.result().out_info if self._mesh else lowered.out_info
                steps = pool.submit(compile_program, _steps.lower(*arguments, state, params, np.int32(0)))
            pool.shutdown(wait=False)
            self._programs[shape] = Programs(prefill.result(), steps)
        return self._programs[shape]


@partial(jax.jit, static_argnums=(0, 1))
def _prefill(
    decoder: Decoder, graph: nnx.GraphDef, weights: nnx.State, sequences: Sequences, params: SamplingParams
) -> DecodeState:
    return _sharded(decoder.prefill(nnx.merge(graph, weights), sequences, params))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _steps(
    decoder: Decoder, graph: nnx.GraphDef, weights: nnx.State, state: DecodeState, params: SamplingParams, count: Array
) -> DecodeState:
    """Up to `count` steps, or until all rows are finished."""
    step = partial(decoder.step, nnx.merge(graph, weights), params=params)
    return _sharded(repeat_while(lambda state: state.sequences.unfinished.any(), step, state, at_most=count))


def _sharded(state: DecodeState) -> DecodeState:
    """On a mesh, give the state the sharding that the next call was compiled for."""
    sequences, own = jax.tree.map(constrain, (state.sequences, state.own))
    return DecodeState(sequences, state.cache.sharded(), own)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
