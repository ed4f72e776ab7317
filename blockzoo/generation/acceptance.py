"""How well a draft head does, counted while it really decodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from blockzoo.generation.prompt_file import PromptFile
from blockzoo.options.types import Schedule


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    schedule: Schedule
    acceptance: list[float]  # for each slot, the share of its drafts that were kept; those before it were kept too
    tokens_per_pass: float  # the prefill counts as a pass, so plain decoding makes exactly 1
    answers: int
    new_tokens: int


def measure_acceptance(questions: PromptFile, progress: Callable[[int, int], None] | None) -> Acceptance:
    tokens = passes = 0
    for done, (_, result) in enumerate(questions.answers(), 1):
        tokens, passes = tokens + len(result.token_ids), passes + 1 + result.forwards
        if progress:
            progress(done, questions.count)
    runner = questions.generator.runner
    return Acceptance(
        schedule=runner.schedule,
        acceptance=(runner.accepted / np.maximum(runner.offered, 1)).tolist(),
        tokens_per_pass=tokens / passes,
        answers=questions.count,
        new_tokens=tokens,
    )
