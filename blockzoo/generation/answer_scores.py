"""Judge a model by its answers: how many equal the data's own, and how fast they are written."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from blockzoo.data.chat.marks import split_reasoning
from blockzoo.errors import BlockzooError, located
from blockzoo.generation.generator import Generator
from blockzoo.generation.prompt_file import PromptFile

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class AnswerScores:
    exact_match: float | None  # a fraction of the rows that have a reference; None if none has
    tokens_per_pass: float  # the prefill counts as a pass, so plain decoding makes exactly 1
    tokens_per_second: float  # with the prefill, and without compiling
    answers: int
    new_tokens: int


class AnswerScorer:
    """Scores a file's answers. The references are checked first, so a wrong pattern shows before the weights load."""

    def __init__(self, prompts: PromptFile, pattern: str | None) -> None:
        self._prompts = prompts
        self._pattern = None if pattern is None else re.compile(pattern)
        self._references = 0
        for question in prompts.questions():
            self._references += question.reference is not None
            if question.reference is not None:
                with located(question.place):
                    check_reference(question.reference, self._pattern)
        if pattern is not None and not self._references:
            raise BlockzooError("--answer-pattern needs rows that end in an answer, and none does. Leave it out.")
        if 0 < self._references < prompts.count:
            log.warning(
                "%d of %d rows end in no answer of plain text, so exact_match leaves them out.",
                *(prompts.count - self._references, prompts.count),
            )

    def __call__(
        self,
        generator: Generator,
        write: Callable[[dict[str, Any]], None] | None,
        progress: Callable[[int, int], None] | None,
    ) -> AnswerScores:
        tokens = passes = right = unfinished = 0
        started_at = generator.seconds
        for done, (question, result) in enumerate(self._prompts.answers(generator), 1):
            tokens += len(result.token_ids)
            passes += result.passes
            reference = question.reference
            is_right = None if reference is None else self._compared(result.text) == self._compared(reference)
            right += bool(is_right)
            unfinished += not result.stopped
            if write:
                prompt = question.asked if isinstance(question.asked, str) else question.asked.messages
                texts = {"prompt": prompt, "answer": result.text, "reference": reference}
                write(texts | {"exact_match": is_right, "stopped": result.stopped})
            if progress:
                progress(done, self._prompts.count)
        if unfinished and self._references:
            log.warning(
                "%d of %d answers reached --max-new-tokens, and are judged as they were cut. Raise it to let them end.",
                *(unfinished, self._prompts.count),
            )
        return AnswerScores(
            exact_match=right / self._references if self._references else None,
            tokens_per_pass=tokens / passes,
            tokens_per_second=tokens / (generator.seconds - started_at),
            answers=self._prompts.count,
            new_tokens=tokens,
        )

    def _compared(self, answer: str) -> str | None:
        return compared_part(answer, self._pattern)


def compared_part(answer: str, pattern: re.Pattern[str] | None) -> str | None:
    """The text after any reasoning, or the pattern's last match in it: its first group, if it has one."""
    text = split_reasoning(answer)[1]
    if pattern is None:
        return text.strip()
    matches = [match[min(pattern.groups, 1)] for match in pattern.finditer(text)]
    return next((match.strip() for match in reversed(matches) if match), None)


def check_reference(reference: str, pattern: re.Pattern[str] | None) -> None:
    if compared_part(reference, pattern) is None:
        raise BlockzooError(
            f"--answer-pattern finds nothing in the reference, which ends {reference[-60:]!r}. "
            "Give a pattern that every reference holds."
        )
