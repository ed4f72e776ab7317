"""What /metrics shows to Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from blockzoo.generation.engine.engine import Engine
from blockzoo.generation.results import Generation

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        self._tokens = self._passes = 0
        scheduler = engine.scheduler
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="blockzoo", registry=self.registry)
        self.requests = counter("requests", "Requests for answers, by HTTP status.", ["status"])
        self.cancelled = counter("cancelled_answers", "Answers whose client had left.")
        self._totals = [
            counter("prompt_tokens", "Tokens in the prompts of finished answers."),
            counter("cached_prompt_tokens", "Prompt tokens that the prefix cache had."),
            counter("generated_tokens", "Tokens in finished answers."),
            counter("passes", "Passes for finished answers, with the prefill as one."),
        ]
        self.first_token = Histogram(
            "blockzoo_time_to_first_token_seconds",
            "From the queue to the end of the prefill.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        for name, description, read in (
            ("tokens_per_pass", "Generated tokens over passes.", lambda: self._tokens / max(self._passes, 1)),
            ("running_answers", "Answers that have a row.", lambda: len(scheduler.active)),
            ("waiting_answers", "Answers that wait for a row or for pages.", lambda: len(scheduler.waiting)),
            ("preemptions", "Times that an answer lost its pages to older ones.", lambda: scheduler.preemptions),
            ("kv_cache_bytes", "The pages that running answers use.", lambda: scheduler.used_bytes),
            ("prefix_cache_bytes", "What is kept of finished answers.", lambda: scheduler.cached_bytes),
            ("compiled_programs", "Fixed after the start.", lambda: len(engine.runner.compiler.programs)),
        ):
            Gauge(name, description, namespace="blockzoo", registry=self.registry).set_function(read)

    def count(self, result: Generation, reused: int) -> None:
        tokens = len(result.token_ids)
        passes = result.passes
        self._tokens += tokens
        self._passes += passes
        for total, amount in zip(self._totals, (len(result.prompt_token_ids), reused, tokens, passes), strict=True):
            total.inc(amount)
