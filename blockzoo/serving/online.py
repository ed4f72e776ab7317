"""The engine as a server runs it: for requests that come at any time, with all programs compiled beforehand."""

import logging

import jax
import psutil

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.base import Decoder
from blockzoo.generation.engine.engine import Engine, Extras
from blockzoo.generation.engine.job import Job
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.request import Request
from blockzoo.options.generation import SamplingOptions
from blockzoo.options.serving import ServerOptions

log = logging.getLogger(__name__)

_PREFILL_SLOTS = 64  # between two steps of the running answers, or else one page


class OnlineEngine(Engine):
    max_steps = 8  # a new request waits for the call to end

    def __init__(self, runner: Runner, tokenizer: Tokenizer, options: ServerOptions, longest: int) -> None:
        super().__init__(runner, tokenizer, options.batch_size, options.prefix_cache)
        self.keeps_pages, self._longest, self._turn = True, longest, 0
        # A pass over four rows costs little more than one over two.
        rows = options.batch_size
        self._sizes = sorted({rows, *(2**power for power in range(rows.bit_length()) if power != 1)})
        self._plans: dict[int, set[Decoder]] = {}  # by batch size: those that are compiled

    def warm_up(self) -> None:
        """Allocate the cache, and compile and run every program."""
        runner, planner = self.runner, self.runner.planner
        chosen = {}
        for size in self._sizes:
            self._plan(size, self._longest, room=float("inf"))
            chosen[size] = {
                self.decoder,
                *([planner.plain] if planner else []),
                *([self._guided] if self._guided else []),
            }
        self._plans = chosen
        room = max(decoder.room_after_end(runner.model) for decoders in chosen.values() for decoder in decoders)
        needed = self._longest + max(room, runner.page_size)
        self._allocate(needed + -needed % 64)
        job = Job(Request([0], 1, 0, SamplingOptions()), runner.model, self._tokenizer, streams=False)
        job.enter(0, runner.capacity, now=0)
        self._prepare(job, [(decoder, size) for size, decoders in chosen.items() for decoder in decoders])
        runner.write_page(0, 0, runner.read_page(0, 0))
        runner.clear(0)
        self.submit(
            job.request._replace(
                new_tokens=min(2, self._longest - 1),
                prompt=[0] * min(max(runner.model.grid.offset, 1), self._longest - 1),
            )
        )
        while not self.is_idle:
            if failed := [job.error for job in self.step() if job.error]:
                raise failed[0]

    def _allocate(self, capacity: int) -> None:
        shapes = jax.tree.leaves(self.runner.buffer_shapes(self.batch_size, capacity))
        size, free = sum(x.size * x.dtype.itemsize for x in shapes), psutil.virtual_memory().available
        what = f"The KV cache for {self.batch_size} answers of {self._longest:,} tokens takes {size / 1e9:,.1f} GB"
        if self.runner.model.backend.uses_host_memory and size > free:
            raise BlockzooError(f"{what}, and {free / 1e9:,.1f} GB are free. Lower --batch-size or --max-length.")
        log.info("%s. Compiling.", what)
        self.runner.allocate(self.batch_size, capacity)

    def _make_room(self) -> None:
        if not self.runner.has_buffers:
            self.runner.allocate(self.runner.rows, self.runner.capacity)

    def _work(self) -> None:
        """The oldest prompt and the shortest take turns, so that neither a long nor a short one waits for long."""
        self._turn += 1
        for _ in range(max(_PREFILL_SLOTS // self.runner.page_size, 1)):
            if self.prefilling:
                self._prefill(
                    self.prefilling[0] if self._turn % 2 else min(self.prefilling, key=lambda job: job.unread)
                )
            if self._advanced:  # a first token is sent at once
                break
        if self.running and not (self._advanced and len(self.running) == 1):
            self._decode()

    def _batch_size_for(self, jobs: int) -> int:
        return next(size for size in self._sizes if size >= jobs)

    def _extras(self, jobs: list[Job]) -> Extras:
        return Extras(logprobs=True, masks=True)

    def _plan(self, batch_size: int, capacity: int, room: float) -> None:
        super()._plan(batch_size, self._longest, room)  # passes were timed for this capacity

    def _fits(self, plan: Decoder, batch_size: int, room: float) -> bool:
        return not self._plans or plan in self._plans[batch_size]
