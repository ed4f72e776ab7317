"""How many drafts are accepted, counted while the model really decodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.generator import Generator
from blockzoo.generation.prompt_file import PromptFile
from blockzoo.options.types import Schedule


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    schedule: Schedule
    acceptance: list[float]  # for each slot, the share of its drafts that were kept; those before it were kept too
    tokens_per_pass: float  # the prefill counts as a pass, so plain decoding makes exactly 1
    answers: int
    new_tokens: int


def measure_acceptance(
    generator: Generator, prompts: PromptFile, progress: Callable[[int, int], None] | None
) -> Acceptance:
    runner, tokens, passes = generator.runner, 0, 0
    assert isinstance(runner.decoder, SpeculativeDecoder)
    for done, (_, result) in enumerate(prompts.answers(generator), 1):
        tokens, passes = tokens + len(result.token_ids), passes + 1 + result.forwards
        if progress:
            progress(done, prompts.count)
    return Acceptance(
        schedule=runner.decoder.schedule,
        acceptance=(runner.counters["accepted"] / np.maximum(runner.counters["offered"], 1)).tolist(),
        tokens_per_pass=tokens / passes,
        answers=prompts.count,
        new_tokens=tokens,
    )
