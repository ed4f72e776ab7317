"""Compile a decoder's prefill and step, and run them over one batch of requests."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.base import Decoder, DecodeState, Sequences, repeat_while
from blockzoo.generation.decoders.block import prefill_chunk
from blockzoo.generation.planner import Planner
from blockzoo.generation.request import Request
from blockzoo.generation.sampling import NO_TOKEN, SamplingParams
from blockzoo.models.decoding_weights import for_decoding
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import SamplingOptions
from blockzoo.sharding.mesh import mesh_of, use_mesh
from blockzoo.sharding.specs import constrain

_STEPS_PER_CALL = 32  # Python sees Ctrl-C only between calls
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
        self._stop_ids = [*stop_ids, *[NO_TOKEN] * (-len(stop_ids) % 4)]  # padded, so that few shapes compile
        self.model = for_decoding(model)
        self._graph, self._weights = nnx.split(self.model)
        self._prefills: dict[tuple[int, ...], jax.stages.Compiled] = {}  # by batch size and capacity
        self._steps: dict[tuple[Decoder, tuple[int, ...]], Future[jax.stages.Compiled]] = {}
        self.counters: dict[str, np.ndarray] = {}  # the decoder's, summed over all rows so far
        self.planner: Planner | None = None  # if there is one, it replaces the decoder between calls

    def decode(self, requests: Sequence[Request], batch_size: int, *, streams: bool = False) -> Iterator[Snapshot]:
        """The sequences after the prefill, and then after every few steps, or after each one if it `streams`."""
        # A conversation grows with every turn. It gets more room than it needs, so that it is compiled for less often.
        most_steps, multiple = (1, 512) if streams else (_STEPS_PER_CALL, 128 if batch_size == 1 else 64)
        longest = max(len(request.prompt) + request.new_tokens for request in requests)
        self._plan(batch_size, _round_up(longest, multiple), room=math.inf)
        inputs = self.inputs([*requests, *[_IDLE] * (batch_size - len(requests))], multiple)
        programs, capacity = self.compile(*inputs), inputs[0].tokens.shape[1]
        if not streams:  # compiling must not share the cores with a timed batch
            programs.steps.result()
        seconds, started, steps, counted = 0.0, time.perf_counter(), 0, dict[str, np.ndarray]()
        state = programs.prefill(self._weights, *inputs)
        while True:
            sequences = jax.tree.map(np.array, state.sequences)  # copies, since the next call reuses the memory
            counted = self._count(state, counted, steps)
            seconds += time.perf_counter() - started
            if (sequences.tokens == NO_TOKEN).any():
                raise BlockzooError(
                    "The model's logits are not finite, so it has no answer. Its weights hold NaN or huge values, or "
                    "its type overflows. If training diverged, train again with a lower learning rate."
                )
            yield Snapshot(sequences, seconds)
            if not sequences.unfinished.any():
                return
            self._plan(batch_size, capacity, room=capacity - longest)
            steps = self.planner.steps_until_next_choice(most_steps) if self.planner else most_steps
            program = self.compile(*inputs).steps.result()
            started = time.perf_counter()
            state = program(self._weights, state, inputs[1], np.int32(steps))

    def _plan(self, batch_size: int, capacity: int, room: float) -> None:
        if self.planner:
            self.decoder = self.planner.choose(
                batch_size, capacity, lambda plan: plan.room_after_end(self.model) <= room
            )

    def _count(self, state: DecodeState, before: dict[str, np.ndarray], steps: int) -> dict[str, np.ndarray]:
        """Add what the latest steps have counted, and return the batch's counts so far."""
        counts = {name: np.asarray(by_row).sum(axis=0) for name, by_row in self.decoder.counters(state).items()}
        new = {name: count - before.get(name, 0) for name, count in counts.items()}
        self.counters = {name: self.counters.get(name, 0) + count for name, count in new.items()}
        if self.planner:
            self.planner.observe(steps, **new)
        return counts

    def inputs(self, requests: Sequence[Request], multiple: int) -> tuple[Sequences, SamplingParams]:
        """What the prefill takes. The capacity is rounded up to at least a `multiple`, so that few shapes compile."""
        model, chunk = self.model, prefill_chunk(self.model)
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
        if (self.decoder, shape) not in self._steps:
            pool, arguments = ThreadPoolExecutor(), (self.decoder, self._graph, self._weights)
            compile_program = self.model.backend.compile_decoding
            with use_mesh(self._mesh):
                if shape in self._prefills:  # a planner's decoders share their prefill
                    prefill, state = None, self._prefills[shape].out_info
                else:
                    lowered = _prefill.lower(*arguments, sequences, params)
                    prefill = pool.submit(compile_program, lowered)
                    # On a mesh, only the compiler knows how the cache is split. Elsewhere, neither has to wait.
                    state = prefill.result().out_info if self._mesh else lowered.out_info
                steps = _steps.lower(*arguments, state, params, np.int32(0))
                self._steps[self.decoder, shape] = pool.submit(compile_program, steps)
            pool.shutdown(wait=False)
            if prefill:
                self._prefills[shape] = prefill.result()
        return Programs(self._prefills[shape], self._steps[self.decoder, shape])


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
