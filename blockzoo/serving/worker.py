"""The thread that owns the engine. The event loop sends it requests, and gets their events back."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from blockzoo.generation.engine.engine import Engine
from blockzoo.generation.engine.job import Job
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.logprobs import TokenLogprob
from blockzoo.serving.metrics import Metrics

log = logging.getLogger(__name__)


class Event(NamedTuple):
    """What is new in one answer. The last has a result or an error."""

    choice: int
    reasoning: str = ""
    content: str = ""
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None  # in the first event
    result: Generation | None = None
    reused: int = 0  # the prompt's tokens that the prefix cache had
    error: Exception | None = None


@dataclass
class _Listener:
    events: asyncio.Queue
    loop: asyncio.AbstractEventLoop
    choice: int
    arrived: float
    told: int = 0  # tokens
    has_begun: bool = False

    def send(self, event: Event) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Job, _Listener] = {}
        self.thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def submit(self, requests: list[Request], events: asyncio.Queue, *, streams: bool) -> None:
        loop = asyncio.get_running_loop()
        now = time.perf_counter()

        def add(choice: int, request: Request) -> None:
            self._listeners[self._engine.submit(request, streams=streams)] = _Listener(events, loop, choice, now)

        for numbered in enumerate(requests):
            self._commands.put(partial(add, *numbered))

    def cancel(self, events: asyncio.Queue) -> None:
        """Free the rows of all answers that still report to this queue."""

        def remove() -> None:
            for job in [job for job, listener in self._listeners.items() if listener.events is events]:
                self._engine.cancel(job)
                del self._listeners[job]
                self._metrics.cancelled.inc()

        self._commands.put(remove)

    def stop(self) -> None:
        self._commands.put(None)
        self.thread.join()

    def _run(self) -> None:
        while True:
            while self._engine.is_idle or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
            try:
                for job in self._engine.step():
                    self._report(job)
            except Exception as error:  # as when the device runs out of memory; the cache is then made anew
                log.error("A step failed, and so did the answers in it: %r", error)
                started = [job for job in self._listeners if job not in self._engine.scheduler.waiting]
                for job in started or list(self._listeners):
                    self._engine.cancel(job)
                    job.error = error
                    self._report(job)

    def _report(self, job: Job) -> None:
        listener = self._listeners.pop(job) if job.result or job.error else self._listeners[job]
        if job.error:
            listener.send(Event(listener.choice, error=job.error))
            return
        if not listener.has_begun:
            listener.has_begun = True
            self._metrics.first_token.observe(time.perf_counter() - listener.arrived)
        if job.result:
            self._metrics.count(job.result, job.reused)
        if job.streams:
            update = job.update()
            texts = update.reasoning, update.content
        elif job.result:
            message = job.result.message or {"content": job.result.text}
            texts = message.get("reasoning_content", ""), message["content"] or ""
        else:
            return
        if any(texts) or job.result:
            logprobs = None if job.logprobs is None else job.logprobs[listener.told :]
            of_prompt = None if listener.told else job.prompt_logprobs
            listener.told = len(job.token_ids)
            listener.send(Event(listener.choice, *texts, logprobs, of_prompt, job.result, job.reused))
