"""What /metrics shows to Prometheus."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from blockzoo.generation.engine.engine import Engine
from blockzoo.generation.engine.job import Generation

_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry, self._tokens, self._passes = CollectorRegistry(), 0, 0
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="blockzoo", registry=self.registry)
        self.requests = counter("requests", "Requests for answers, by HTTP status.", ["status"])
        self.cancelled = counter("cancelled_answers", "Answers whose client had left.")
        self._totals = [
            counter("prompt_tokens", "Tokens in the prompts of finished answers."),
            counter("cached_prompt_tokens", "Those of them that the prefix cache had."),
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
            ("tokens_per_pass", "Of all finished answers.", lambda: self._tokens / max(self._passes, 1)),
            ("running_answers", "Those that have a row.", lambda: len(engine.running) + len(engine.prefilling)),
            ("waiting_answers", "Those that wait for a row.", lambda: len(engine.waiting)),
            ("prefix_cache_bytes", "The size of the prefix cache.", lambda: engine.pages.size),
            ("compiled_programs", "It does not grow after the start.", lambda: len(engine.runner.programs)),
        ):
            Gauge(name, description, namespace="blockzoo", registry=self.registry).set_function(read)

    def count(self, result: Generation, reused: int) -> None:
        tokens, passes = len(result.token_ids), 1 + result.forwards
        self._tokens, self._passes = self._tokens + tokens, self._passes + passes
        for total, amount in zip(self._totals, (len(result.prompt_token_ids), reused, tokens, passes), strict=True):
            total.inc(amount)
