"""The engine behind `generate` and `serve`. A step is schedule, run and post-process.

The engine is not thread-safe: one thread submits, cancels and steps.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.base import RowState
from blockzoo.generation.engine.job import Job, StepFeatures
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.engine.scheduler import Plan, Scheduler
from blockzoo.generation.engine.sizing import choose_sizes
from blockzoo.generation.request import Request
from blockzoo.options.generation import SamplingOptions
from blockzoo.sharding.hosts import gathered

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    batch_size: int
    prefix_cache: int  # megabytes
    kv_cache: int | None = None  # megabytes; by default half of the device's free memory
    step_tokens: int | None = None  # by default the backend's, for each row
    min_length: int = 0  # of a prompt with its answer, that the cache is sized for from the start
    max_steps: int = 32  # in one call; Python sees a new request or Ctrl-C only between calls
    stream_seconds: float = 0.0  # a stream may take as many steps in one call as fit in this time


class Engine:
    """Schedules requests onto rows and pages of the KV cache, and decodes them in one batch."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, settings: EngineSettings) -> None:
        backend = runner.model.backend
        self.runner = runner
        self.settings = settings
        step_tokens = settings.step_tokens or settings.batch_size * backend.step_tokens
        self.scheduler = Scheduler(runner.policy, runner.model.grid, step_tokens)
        self._tokenizer = tokenizer
        # All hosts must compile the same programs, so they take the same budget.
        self._budget = 10**6 * (settings.kv_cache or int(gathered(backend.free_memory() // (2 * 10**6)).min()))
        self._fixed_features: StepFeatures | None = None
        self._advanced: list[Job] = []
        self._seconds = 0.0
        self._step_seconds = float("inf")  # of the decoder's latest step

    @property
    def seconds(self) -> float:
        """The time spent in steps so far, without compiling."""
        return self._seconds - self.runner.compiler.seconds

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.waiting or self.scheduler.active)

    def submit(self, request: Request, *, streams: bool = False) -> Job:
        job = Job(request, self.runner.model, self._tokenizer, streams=streams)
        self.scheduler.waiting.append(job)
        return job

    def cancel(self, job: Job) -> None:
        self.scheduler.remove(job)

    def step(self) -> list[Job]:
        """Returns the jobs that have new tokens, a result or an error."""
        self._advanced = []
        began = self.seconds
        with self._timed():
            self._make_room()
            plan = self.scheduler.schedule(self._max_steps())
            states = self._run(plan)
            self._post_process(plan, states)
        for job in self.scheduler.active + self._advanced:
            job.note_step(began, self.seconds)
        return self._advanced

    def warm_up(self, max_length: int) -> None:
        """Fix the cache's size, and compile and run every program, so that no request ever waits for the compiler."""
        rows = self.settings.batch_size
        # A pass over four rows costs little more than one over two.
        batch_sizes = tuple(sorted({rows, *(2**power for power in range(rows.bit_length()) if power != 1)}))
        self._fixed_features = StepFeatures(logprobs=True, masks=True)
        self._allocate(batch_sizes, max_length, multiple=64)
        sizes = self.scheduler.sizes
        tokens = f"{sizes.pages * sizes.page_size:,} tokens"
        log.info("The KV cache holds %s, in up to %s MB. Compiling.", tokens, f"{sizes.total_bytes / 1e6:,.0f}")
        prompt = [0] * min(max(self.runner.model.grid.offset, 1), max_length - 1)
        job = self.submit(Request(prompt, min(2, max_length - len(prompt)), 0, SamplingOptions()))
        job.prepare(sizes.capacity)
        decoders = [(decoder, size) for size in batch_sizes for decoder in self.runner.policy.candidates(size)]
        programs = self.runner.prepare(job.inputs(self._fixed_features, sizes.room), decoders)
        for program in [*programs, self.runner.score_program()]:
            self.runner.compiler.finished(program)
        if sizes.has_row_state:
            self.runner.write_row(0, self.runner.read_row(0))
        while not self.is_idle:
            self.step()
        if job.error:
            raise job.error

    def _run(self, plan: Plan) -> dict[Job, RowState]:
        """The new state of each job that has begun its answer or decoded."""
        room = self.scheduler.sizes.room
        for job, snapshot in plan.snapshots.items():
            self.runner.write_row(job.row, snapshot)
        outputs = self.runner.prefill(plan.chunks)
        for job, first in plan.chunks:
            job.note_prefill(first + self.scheduler.sizes.chunk)

        states = {}
        for job, hidden in outputs.items():
            if not job.unread and not job.has_begun:
                with self._alone(job):
                    states[job] = self.runner.begin(job.inputs(self._features([job]), room), hidden)

        inputs = {}
        features = self._features(plan.decoding)
        for job in plan.decoding:
            with self._alone(job):
                inputs[job] = job.inputs(features, room, plan.decoder)
        if inputs:
            started = time.perf_counter()
            states |= self.runner.decode(plan.decoder, inputs, plan.batch_size, plan.steps)
            self._step_seconds = (time.perf_counter() - started) / plan.steps
        return states

    def _post_process(self, plan: Plan, states: dict[Job, RowState]) -> None:
        """Let the jobs take their new tokens, publish their full pages, and free the rows of those that ended."""
        for job, state in states.items():
            with self._alone(job):
                job.advance(state)
                self._advanced.append(job)
        read = {chunk.job for chunk in plan.chunks}
        for job in list(self.scheduler.active):
            self.scheduler.publish(job)
            if name := self.scheduler.snapshot_due(job, has_read=job in read):
                self.scheduler.pool.keep_snapshot(name, self.runner.read_row(job.row))
            if job.result:
                self.scheduler.remove(job)

    def _make_room(self) -> None:
        """Between jobs, grow the cache for the waiting ones. It never shrinks, since each size is compiled for."""
        scheduler = self.scheduler
        sizes = self.runner.sizes
        if scheduler.active or not scheduler.waiting:
            return
        first = scheduler.waiting[0]
        rows = max(min(len(scheduler.waiting), self.settings.batch_size), sizes.rows if sizes else 1)
        length = max(self.settings.min_length, *(job.request.end for job in scheduler.waiting))
        # A preempted job keeps its tokens in a row of the present capacity, so it must finish first.
        may_grow = not any(job.has_begun for job in scheduler.waiting)
        if sizes is None or (may_grow and (rows > sizes.rows or length > sizes.max_length)):
            # A conversation grows with every turn. It gets spare room, so that it is compiled for less often.
            multiple = 512 if first.streams else 128 if rows == 1 else 64
            self._allocate((rows,), max(length, sizes.max_length if sizes else 0), multiple)
            self._prepare(first)
        elif not self.runner.has_buffers:
            self.runner.allocate(sizes, keeps_pages=False)
            scheduler.resize(sizes, keeps_pages=False)

    def _allocate(self, batch_sizes: tuple[int, ...], length: int, multiple: int) -> None:
        runner = self.runner
        budgets = {"budget": self._budget, "prefix_budget": self.settings.prefix_cache * 10**6}
        like = runner.cached_states()
        choose = partial(choose_sizes, runner.model, like, runner.policy, batch_sizes, length, **budgets)
        try:
            sizes = choose(multiple=multiple)
        except BlockzooError:  # the budget may still do without spare room
            sizes = choose(multiple=1)
        keeps_pages = runner.has_buffers and sizes.extends(self.scheduler.sizes)
        runner.allocate(sizes, keeps_pages=keeps_pages)
        self.scheduler.resize(sizes, keeps_pages=keeps_pages)

    def _prepare(self, job: Job) -> None:
        """Compile side by side. A stream shows its first token while the decoder's program is still compiling."""
        sizes = self.scheduler.sizes
        job.prepare(sizes.capacity)
        decoder = self.runner.policy.choose(sizes.rows, [job.forced])
        with self._alone(job):
            programs = self.runner.prepare(job.inputs(self._features([job]), sizes.room), [(decoder, sizes.rows)])
            for program in () if job.streams else programs:
                self.runner.compiler.finished(program)

    def _max_steps(self) -> int:
        limit = self.settings.max_steps
        if any(job.needs_each_step for job in self.scheduler.active):
            return 1
        if any(job.watches_text for job in self.scheduler.active):
            return min(max(int(self.settings.stream_seconds / self._step_seconds), 1), limit)
        return limit

    def _features(self, jobs: list[Job]) -> StepFeatures:
        return self._fixed_features or StepFeatures.of(jobs)

    @contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        """A job that fails ends, and the others go on."""
        try:
            yield
        except BlockzooError as error:
            job.error = error.with_traceback(None)  # its frames would keep the job, and its grammar, in a cycle
            self.scheduler.discard(job)
            self._advanced.append(job)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - started
