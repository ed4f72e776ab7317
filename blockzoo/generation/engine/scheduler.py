"""Schedule: decide which jobs get rows and pages, and what the next step computes. This is plain Python."""

import math
from collections import deque
from os.path import commonprefix
from typing import Any, NamedTuple

from blockzoo.contracts.settings import Grid
from blockzoo.generation.decoders.base import Decoder
from blockzoo.generation.decoders.policy import Policy
from blockzoo.generation.engine.job import Job
from blockzoo.generation.engine.page_pool import PagePool
from blockzoo.generation.engine.sizing import MAX_NEW_TOKENS, Sizes


class Chunk(NamedTuple):
    """A piece of a prompt, which takes one row of a prefill pass."""

    job: Job
    first: int  # its position


class Plan(NamedTuple):
    """The work of one step."""

    snapshots: dict[Job, Any]  # to copy into the rows of jobs that resume after a shared prefix
    chunks: list[Chunk]
    decoding: list[Job]
    decoder: Decoder
    batch_size: int
    steps: int  # of the decoder, before it returns to the host


class Scheduler:
    """A job waits, is prefilled, and then runs. If the pool is full, the newest job loses its pages and waits again."""

    def __init__(self, policy: Policy, grid: Grid, step_tokens: int) -> None:
        self._policy = policy
        self._grid = grid
        self._step_tokens = step_tokens
        self.waiting = deque[Job]()
        self.active: list[Job] = []  # those with a row, the oldest first
        self.pool = PagePool(0, 0, 0)
        self.sizes: Sizes  # which the engine sets before the first step
        self.preemptions = 0
        self._turn = 0

    @property
    def used_bytes(self) -> int:
        return (self.pool.size - self.pool.available) * self.sizes.page_bytes

    @property
    def cached_bytes(self) -> int:
        return self.pool.cached * self.sizes.page_bytes + len(self.pool.snapshots) * self.sizes.row_bytes

    def schedule(self, max_steps: int) -> Plan:
        self._preempt_until_pages_suffice()
        snapshots = self._admit()
        running = [job for job in self.active if not job.unread]
        batch_size = self.sizes.batch_size_for(len(running))
        decoder = self._policy.choose(batch_size, [job.forced for job in running]) if running else self._policy.decoder
        chunks = self._chunks(self._step_tokens - len(running) * decoder.slots(self._grid))
        steps = self._policy.steps_until_next_choice(max_steps)
        if chunks or not self._reserve_pages(steps):
            steps = 1
        return Plan(snapshots, chunks, running, decoder, batch_size, steps)

    def remove(self, job: Job) -> None:
        if job in self.active:
            self.active.remove(job)
            self.pool.release(job.pages)
            job.pages = []
        elif job in self.waiting:
            self.waiting.remove(job)

    def discard(self, job: Job) -> None:
        """Remove a job that has failed. Its own pages may hold NaN, so no later request gets them."""
        for page in job.pages[job.reused // self.sizes.page_size :]:
            self.pool.unpublish(page)
        self.remove(job)

    def resize(self, sizes: Sizes, *, keeps_pages: bool) -> None:
        self.sizes = sizes
        if keeps_pages:
            self.pool.grow(sizes.pages, sizes.max_snapshots)
        else:
            self.pool = PagePool(sizes.pages, sizes.max_cached_pages, sizes.max_snapshots)

    def publish(self, job: Job) -> None:
        """Offer the job's full pages to later requests."""
        final = job.prefilled if job.unread else min(job.length, job.position)
        hashes = job.page_hashes(final, self.sizes.page_size)
        for index in range(job.published, len(hashes)):
            self.pool.publish(job.pages[index], hashes[index])
        job.published = len(hashes)

    def snapshot_due(self, job: Job, *, has_read: bool) -> bytes | None:
        """The hash under which to keep the row's state, if the job is at its fork, or its prompt's or answer's end."""
        size = self.sizes.page_size
        if has_read and not job.unread:
            count = (job.length - 1) // size  # all that the same prompt could skip
        elif has_read and job.fork <= job.prefilled < job.fork + self.sizes.chunk:
            count = job.fork // size
        elif job.result and self._can_resume(job):
            count = job.published
        else:
            return None
        is_wanted = 0 < count <= job.published and self.pool.wants_snapshot(job.hashes[count - 1])
        return job.hashes[count - 1] if is_wanted else None

    def _can_resume(self, job: Job) -> bool:
        """Whether the row still has the state at its last published page. It may have run on past its answer's end."""
        size = self.sizes.page_size
        ring_is_whole = job.start + 2 * self.sizes.room - job.published * size <= self.sizes.layout.size.overhang
        return ring_is_whole and job.length // size <= job.published  # a recurrent state may stand at the length's page

    def _admit(self) -> dict[Job, Any]:
        """Give waiting jobs a row, the known pages of their prefix, and new pages for the rest."""
        snapshots = {}
        free_rows = sorted(set(range(self.sizes.rows)) - {job.row for job in self.active})
        for job in list(self.waiting):
            if not free_rows or job.request.end > self.sizes.max_length:  # a longer job waits for a larger cache
                break
            job.prepare(self.sizes.capacity)
            # The last block is always read, since its outputs give the first token. A scored prompt is read whole.
            hashes = [] if job.scores_prompt else job.page_hashes(job.length - 1, self.sizes.page_size)
            known = self.pool.known(hashes)
            shared = known[: self._resumable(hashes[: len(known)])]
            if self._waits_for_prefix(hashes, len(shared)):
                continue
            new = self._pages_for(job.length + self.sizes.margin) - len(shared)
            if not self.pool.can_give(shared, new + len(self.active)):  # a spare page each, or it is soon preempted
                break
            if shared and self.sizes.has_row_state:
                snapshots[job] = self.pool.use_snapshot(hashes[len(shared) - 1])
            self.waiting.remove(job)
            self.active.append(job)
            job.enter(free_rows.pop(0), self.pool.take(shared, new), len(shared), self.sizes.page_size)
            if self.pool.max_snapshots and len(known) > len(shared):
                job.fork = len(known) * self.sizes.page_size
        return snapshots

    def _waits_for_prefix(self, hashes: list[bytes], shared: int) -> bool:
        """Whether another job is reading more of this prefix than the `shared` pages. It then forks where they part."""
        size = self.sizes.page_size
        for job in self.active if self.pool.max_cached else ():
            common = size * len(commonprefix([job.hashes, hashes])) if job.unread else 0
            if common > max(shared * size, job.prefilled):
                if self.pool.max_snapshots and not job.prefilled < job.fork <= common:
                    job.fork = common
                return True
        return False

    def _resumable(self, hashes: list[bytes]) -> int:
        """How many of these known pages a job can skip."""
        if not self.sizes.has_row_state:
            return len(hashes)
        return max((count for count, name in enumerate(hashes, 1) if name in self.pool.snapshots), default=0)

    def _chunks(self, budget: int) -> list[Chunk]:
        """The oldest prompt and the shortest go first in turn, so that neither a long nor a short one waits long."""
        self._turn += 1
        reading = [job for job in self.active if job.unread]
        if self._turn % 2 == 0:
            reading.sort(key=lambda job: job.unread)
        width = self.sizes.chunk
        rows = self.sizes.chunks_a_pass
        count = max(budget // (width * rows), 1) * rows  # in whole passes
        chunks: list[Chunk] = []
        for job in reading:
            end = job.fork if job.prefilled < job.fork else job.prefilled + job.unread
            chunks += [Chunk(job, first) for first in range(job.prefilled, end, width)[: count - len(chunks)]]
        return chunks

    def _reserve_pages(self, steps: int) -> bool:
        """Give every running job the pages that so many steps may write, if there are enough for all."""
        lacking = {}
        for job in self.active:
            if not job.unread:
                last_start = job.start + min((steps - 1) * self.sizes.room, MAX_NEW_TOKENS)
                needed = self._pages_for(min(last_start, job.request.end) + self.sizes.room)
                lacking[job] = max(needed - len(job.pages), 0)
        if sum(lacking.values()) > self.pool.available:
            return False
        for job, count in lacking.items():
            job.pages += self.pool.take([], count)
        return True

    def _preempt_until_pages_suffice(self) -> None:
        """The pool holds at least one whole row, so the oldest job always goes on."""
        while not self._reserve_pages(steps=1):
            job = self.active[-1]
            self.remove(job)
            self.waiting.appendleft(job)
            self.preemptions += 1

    def _pages_for(self, entries: int) -> int:
        return math.ceil(entries / self.sizes.page_size)
