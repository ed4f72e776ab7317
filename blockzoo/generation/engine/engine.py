"""The scheduler. Each step admits waiting jobs to free rows of the cache, reads some of a prompt, and decodes.

It is not thread-safe: one thread submits, cancels and steps.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.base import Decoder
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.engine.job import Job
from blockzoo.generation.engine.page_pool import Pages, next_key
from blockzoo.generation.engine.runner import Progress, Runner
from blockzoo.generation.request import Request
from blockzoo.generation.sampling.grammar import MAX_MASKS
from blockzoo.generation.sampling.sampler import SamplingParams


class Extras(NamedTuple):
    """What a program takes besides the usual. Each choice is a program of its own."""

    logprobs: bool
    masks: bool
    penalty: bool = True
    temperature: bool = True


class Engine:
    """It is tuned for throughput: prompts are read before decoding goes on, and the cache is sized to the requests."""

    max_steps = 32  # in one call, since Python sees Ctrl-C only between calls

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, batch_size: int, prefix_megabytes: int, longest: int = 0
    ) -> None:
        self.runner, self.batch_size, self._tokenizer = runner, batch_size, tokenizer
        self.decoder = runner.decoder  # or the planner's latest choice
        self._guided = self.decoder.guided(MAX_MASKS - 1) if isinstance(self.decoder, SpeculativeDecoder) else None
        self.pages, self.keeps_pages = Pages(prefix_megabytes * 10**6), False
        self.waiting, self.prefilling, self.running = deque[Job](), list[Job](), list[Job]()
        self.counters: dict[str, np.ndarray] = {}  # the decoder's, summed over all rows so far
        self._longest = longest  # the most tokens, of a prompt and its answer, that a row has room for
        self._advanced: list[Job] = []
        self._seconds, self._lap = 0.0, 0.0

    @property
    def seconds(self) -> float:
        """Spent in steps so far, without compiling and planning."""
        return self._seconds - self.runner.compiling_seconds

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.prefilling or self.running)

    def submit(self, request: Request, *, streams: bool = False) -> Job:
        self.waiting.append(job := Job(request, self.runner.model, self._tokenizer, streams=streams))
        return job

    def cancel(self, job: Job) -> None:
        for jobs in (self.waiting, self.prefilling, self.running):
            if job in jobs:
                jobs.remove(job)

    def step(self) -> list[Job]:
        """Returns the jobs that have new tokens, a result or an error."""
        self._advanced, self._lap = [], time.perf_counter()
        self._admit()
        self._work()
        self._now()
        return list(dict.fromkeys(self._advanced))

    def _work(self) -> None:
        if self.prefilling:
            self._prefill(self.prefilling[0])
        elif self.running:
            self._decode()

    def _admit(self) -> None:
        runner, active = self.runner, self.prefilling + self.running
        if self.waiting and not active:
            self._make_room()
        free = sorted(set(range(runner.rows)) - {job.row for job in active})
        while free and self.waiting and self.waiting[0].request.end <= self._longest:  # a longer one waits for room
            self.prefilling.append(job := self.waiting.popleft())
            job.enter(free.pop(0), runner.capacity, self._now())
            if not runner.programs:  # while it streams, the steps may compile after the first token is shown
                self._prepare(
                    job, [(self._guided if job.constraint and self._is_drafting else self.decoder, runner.rows)]
                )

    def _make_room(self) -> None:
        """Size the cache for all waiting jobs. It never shrinks, since each size is compiled for."""
        runner, longest = self.runner, max(self._longest, *(job.request.end for job in self.waiting))
        rows = max(runner.rows, min(len(self.waiting), self.batch_size))
        if not runner.has_buffers or rows > runner.rows or longest > self._longest:
            # A conversation grows with every turn. It gets spare room, so that it is compiled for less often.
            multiple = 512 if self.waiting[0].streams else 128 if rows == 1 else 64
            self._plan(rows, _round_up(longest, multiple), room=np.inf)
            guides = self._guided if any(job.constraint for job in self.waiting) else None
            room = max(decoder.room_after_end(runner.model) for decoder in (self.decoder, guides or self.decoder))
            needed = max(longest + room, _round_up(longest, runner.page_size))
            capacity = _round_up(needed, max(multiple, runner.page_size, 1 << max(needed.bit_length() - 3, 0)))
            runner.allocate(rows, max(capacity, runner.capacity))
            self._longest = min(runner.capacity - room, runner.capacity // runner.page_size * runner.page_size)

    def _prepare(self, job: Job, decoders: list[Any]) -> None:
        progress, params = self._inputs(job, self._extras([job]))
        self.runner.prepare(decoders, progress.sequences, params, waits=not job.streams)

    def _prefill(self, job: Job) -> None:
        """Read one page of its prompt, after taking all that are known. The last is always read, for its logits."""
        runner, size = self.runner, self.runner.page_size
        while job.unread > size and (page := self.pages.get(key := self._next_key(job))):
            runner.write_page(job.row, job.prefilled, page)
            job.page_keys.append(key)
            self.pages.keep(job.page_keys, page)
            job.prefilled, job.reused = job.prefilled + size, job.reused + size
        with self._alone(job):
            progress, params = self._inputs(job, self._extras([job]))
            progress = runner.prefill(job.row, job.prefilled, progress.sequences, params)
            job.prefilled += size
            if job.unread >= 0:
                self._keep_page(job)
            if job.unread <= 0:
                self.prefilling.remove(job)
                self.running.append(job)
                self._advance(job, progress)

    def _decode(self) -> None:
        size = self._batch_size_for(len(self.running))
        self._plan(size, self.runner.capacity, self.runner.capacity - max(job.request.end for job in self.running))
        max_ahead = self._guided.draft_count if self._guided else min(self.runner.model.grid.block_size, MAX_MASKS) - 1
        extras, inputs = self._extras(self.running), {}
        for job in list(self.running):
            with self._alone(job):
                inputs[job] = self._inputs(job, extras, max_ahead)
        if not inputs:
            return
        # In a batch of all rows, each job stands at its own. Places without a job get a finished row.
        places = {job: job.row if size == self.runner.rows else index for index, job in enumerate(inputs)}
        rows = np.full(size, self.runner.rows, np.int32)
        rows[list(places.values())] = [job.row for job in places]
        progress, params = _stacked(list(inputs.values()), list(places.values()), size)
        for field in (params.repetition_penalty, params.top_p):
            if field is not None:
                field[rows == self.runner.rows] = 1  # is off
        decoder, count = self._decoder_for(params), self._step_count()
        after = self.runner.steps(decoder, rows, progress, params, count)
        self._count(count, progress, after)
        leaves, structure = jax.tree.flatten(after)
        for job, place in places.items():
            with self._alone(job):
                self._advance(job, jax.tree.unflatten(structure, [leaf[place : place + 1] for leaf in leaves]))

    def _batch_size_for(self, jobs: int) -> int:
        return self.runner.rows

    def _extras(self, jobs: list[Job]) -> Extras:
        extras = Extras(any(job.logprobs is not None for job in jobs), any(job.constraint for job in jobs))
        if self.runner.model.backend.has_free_loops:  # one program then branches around what a batch does not use
            return extras
        return extras._replace(
            penalty=any(job.params.repetition_penalty != 1 for job in jobs),
            temperature=any(job.params.temperature for job in jobs),
        )

    def _inputs(self, job: Job, extras: Extras, max_ahead: int = 0) -> tuple[Progress, SamplingParams]:
        allowed = job.allowed(max_ahead, takes_drafts=bool(max_ahead and self._is_drafting)) if extras.masks else None
        # A step writes fewer tokens than this.
        size = 2 + self.runner.decoder.room_after_end(self.runner.model) if extras.logprobs else None
        params = job.params._replace(
            allowed=allowed,
            repetition_penalty=job.params.repetition_penalty if extras.penalty else None,
            temperature=job.params.temperature if extras.temperature else None,
        )
        return job.with_logprobs(size), params

    @property
    def _is_drafting(self) -> bool:
        return isinstance(self.decoder, SpeculativeDecoder) and self.decoder.schedule != "plain"

    def _decoder_for(self, params: SamplingParams) -> Decoder:
        """A grammar must see drafts before they are verified. Without a drafter, enough must be forced to pay."""
        if self._guided is None or params.allowed is None or not params.allowed.known.any():
            return self.decoder
        forced = np.maximum(params.allowed.known - 1, 0).sum()
        return self._guided if self._is_drafting or forced > 2 * (len(self.running) - 1) else self.decoder

    def _step_count(self) -> int:
        if self.prefilling or any(job.is_watched for job in self.running):
            return 1
        planner = self.runner.planner
        return planner.steps_until_next_choice(self.max_steps) if planner else self.max_steps

    def _plan(self, batch_size: int, capacity: int, room: float) -> None:
        if planner := self.runner.planner:
            self._now()
            self.decoder = planner.choose(batch_size, capacity, lambda plan: self._fits(plan, batch_size, room))
            self._lap = time.perf_counter()

    def _fits(self, plan: Decoder, batch_size: int, room: float) -> bool:
        return plan.room_after_end(self.runner.model) <= room

    def _count(self, steps: int, before: Progress, after: Progress) -> None:
        earlier = self.decoder.counters(before.own)
        new = {
            name: np.sum(by_row - earlier[name], axis=0) for name, by_row in self.decoder.counters(after.own).items()
        }
        self.counters = {name: self.counters.get(name, 0) + count for name, count in new.items()}
        if self.runner.planner:
            self.runner.planner.observe(steps, **new)

    def _advance(self, job: Job, progress: Progress) -> None:
        self._advanced.append(job)
        job.advance(progress, self._now())
        grid, size = self.runner.model.grid, self.runner.page_size
        start = int(job.progress.sequences.start[0])
        # Without seeds, the block before `start` may have been cached while it held masks.
        final = min(start - grid.block_size * (grid.offset == 0), len(job.request.prompt) + len(job.token_ids))
        while (first := len(job.page_keys) * size) + size <= final and self.runner.holds(first, start):
            self._keep_page(job)
        if job.result:
            self.running.remove(job)

    def _next_key(self, job: Job) -> bytes:
        first = len(job.page_keys) * self.runner.page_size
        return next_key(
            job.page_keys, np.asarray(job.progress.sequences.tokens)[0, first : first + self.runner.page_size]
        )

    def _keep_page(self, job: Job) -> None:
        first, key = len(job.page_keys) * self.runner.page_size, self._next_key(job)
        job.page_keys.append(key)
        if self.keeps_pages and self.pages.max_bytes:
            self.pages.keep(job.page_keys, self.pages.get(key) or self.runner.read_page(job.row, first))

    @contextmanager
    def _alone(self, job: Job) -> Iterator[None]:
        """A job that fails ends, and the others go on."""
        try:
            yield
        except BlockzooError as error:
            job.error = error.with_traceback(None)  # its frames would keep the job, and its grammar, in a cycle
            self.cancel(job)
            self._advanced.append(job)
            self.runner.clear(job.row)

    def _now(self) -> float:
        now = time.perf_counter()
        self._seconds, self._lap = self._seconds + now - self._lap, now
        return self.seconds


def _stacked(rows: list[Any], places: list[int], size: int) -> Any:
    """Pytrees of one row each, as one of `size` rows. The others hold zeros."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        whole = np.zeros((size, *leaves[0].shape[1:]), leaves[0].dtype)
        whole[places] = np.concatenate(leaves)
        return whole

    return jax.tree.map(stack, *rows)


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple
