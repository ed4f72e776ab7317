"""Drive the compiled passes over one batch of prompts."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from blockzoo.generation.decoders.block import Rows, Rules, advance, needs_wide_pass, prefill
from blockzoo.generation.decoders.speculative import advance_by_drafts, widest_pass
from blockzoo.generation.request import Request
from blockzoo.generation.sampling import Policy
from blockzoo.layers.bfloat16 import bfloat16_weights, staying_narrow, widened
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import compiled, on_cpu
from blockzoo.ops.matmul import reading_bfloat16
from blockzoo.options.generation import SamplingOptions
from blockzoo.options.types import Schedule
from blockzoo.sharding.mesh import mesh_of, use_mesh

_STEPS_PER_CALL = 32  # few enough for Ctrl-C to be heard
_PREFILL_ROWS = 4


class Snapshot(NamedTuple):
    rows: Rows  # in NumPy arrays
    seconds: float


class Runner:
    def __init__(
        self, model: LanguageModel, stop_ids: Sequence[int], options: SamplingOptions, schedule: Schedule | None = None
    ) -> None:
        self._grid, self._seed, self._mesh = model.grid, options.seed, mesh_of(model)
        narrow = staying_narrow(model, bfloat16_weights(model), self._mesh)
        self._graph, self._state = nnx.split(widened(model, but_for=narrow))
        self._reads_bfloat16 = bool(narrow)
        self._filler = model.diffusion.mask_token_id if model.diffusion else 0
        # A CPU pays for every slot of a wide pass. An accelerator hardly does, and waits on memory in each pass.
        self.schedule: Schedule = schedule or ("separate" if on_cpu() else "fused")
        self._draft_slots = model.draft_slots
        self.offered, self.accepted = np.zeros((2, model.draft_slots), int)  # drafts by slot, over all batches
        policy = Policy(
            threshold=options.threshold, temperature=options.temperature, top_k=options.top_k, top_p=options.top_p
        )
        self._rules = Rules(policy, np.array(stop_ids, np.int32))  # type: ignore[arg-type]
        self._compiled: dict[tuple[int, ...], tuple[Any, dict[bool, Future]]] = {}

    def decode(self, requests: Sequence[Request], batch_size: int, *, streams: bool = False) -> Iterator[Snapshot]:
        """The rows after the prefill, and then after every few passes, or each. Rows past the requests are idle."""
        # A conversation grows with every turn, so it gets more room than it needs, and is compiled for less often.
        passes, step = (1, 512) if streams else (_STEPS_PER_CALL, 128 if batch_size == 1 else 64)
        rows, width = self._rows(requests, batch_size, step)
        first, later = self._compile(rows, width)
        if not streams:  # a reader's first token need not wait for these, but a batch's clock should
            wait(later.values())
        seconds, started = 0.0, time.perf_counter()
        decoding = first(self._state, rows, self._rules)
        while True:
            rows = jax.tree.map(np.array, decoding.rows)  # copies, since the next call reuses the memory
            seconds += time.perf_counter() - started
            if not rows.unfinished.any():
                self.offered, self.accepted = self.offered + rows.offered.sum(0), self.accepted + rows.accepted.sum(0)
                yield Snapshot(rows, seconds)
                return
            yield Snapshot(rows, seconds)
            program = later[bool(needs_wide_pass(rows))].result()
            started = time.perf_counter()
            decoding = program(self._state, decoding, self._rules, np.int32(passes))

    def _rows(self, requests: Sequence[Request], batch_size: int, step: int) -> tuple[Rows, int]:
        """The rows before the prefill, and its width. Capacities go in steps, so that few shapes are compiled."""
        size = self._grid.block_size
        lengths, ends, numbers = np.zeros((3, batch_size), np.int32)
        for row, request in enumerate(requests):
            lengths[row], numbers[row] = len(request.prompt), request.number
            ends[row] = len(request.prompt) + request.new_tokens
        starts = lengths // size * size
        width = _round_up(32 if on_cpu() else 256, size)
        # Room for the last canvas to be full, and for the seeds or the drafts after it.
        past_end = 2 * size + self._draft_slots + widest_pass(self._draft_slots) - 1
        needed = max(int(ends.max()) + past_end, _round_up(int(starts.max()), width))
        capacity = _round_up(needed, max(step, width, 1 << max(needed.bit_length() - 3, 0)))
        tokens = np.full((batch_size, capacity), self._filler, np.int32)
        for row, request in enumerate(requests):
            tokens[row, : len(request.prompt)] = request.prompt
        keys = np.stack([np.random.SeedSequence([self._seed, number]).generate_state(2) for number in numbers])
        is_open = np.arange(capacity) >= lengths[:, None]
        stale, drafts = np.zeros(batch_size, bool), np.zeros((batch_size, self._draft_slots), np.int32)
        fields: Any = (tokens, is_open, starts, ends, stale, np.zeros_like(ends), keys, lengths, drafts, drafts)
        return Rows(*fields), width

    def _compile(self, rows: Rows, width: int) -> tuple[Any, dict[bool, Future]]:
        """Ahead of time, so that the clock can leave it out. The programs after the prefill may not be ready yet."""
        shape = rows.tokens.shape
        if shape not in self._compiled:
            widths = (False,) if self._grid.offset else (False, True)
            # A CPU pays for padding, and gains nothing from more than a hundred or so tokens at once.
            group = math.gcd(shape[0], _PREFILL_ROWS) if on_cpu() and not self._mesh else shape[0]
            pool = ThreadPoolExecutor()
            with use_mesh(self._mesh), reading_bfloat16(self._reads_bfloat16):
                built = partial(pool.submit, partial(compiled, is_decoding=True))
                lowered = prefill.lower(self._graph, self._state, rows, self._rules, width, group)
                first = built(lowered)
                # On a mesh, only the compiler knows how the cache is split. Elsewhere, no program waits for another.
                decoding = first.result().out_info if self._mesh else lowered.out_info
                arguments = (self._graph, self._state, decoding, self._rules, np.int32(0))
                if self._draft_slots:
                    later = {False: built(advance_by_drafts.lower(*arguments, self.schedule))}
                else:
                    later = {wide: built(advance.lower(*arguments, wide)) for wide in widths}
            pool.shutdown(wait=False)
            self._compiled[shape] = first.result(), later
        return self._compiled[shape]


def _round_up(length: int, step: int) -> int:
    return -(-length // step) * step
