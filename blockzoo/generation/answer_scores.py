"""Judge a model by its answers: how many equal the data's own, and how fast they are written."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from typing import Any, NamedTuple

from blockzoo.data.chat.marks import split_reasoning
from blockzoo.data.rows.messages import Message
from blockzoo.errors import BlockzooError, located
from blockzoo.generation.generator import Generator
from blockzoo.generation.parsing.calls import same_calls
from blockzoo.generation.parsing.formats import calls_of
from blockzoo.generation.prompt_file import PromptFile, Question
from blockzoo.generation.results import Generation

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class AnswerScores:
    exact_match: float | None  # a fraction of the turns whose reference is text; None if there is none
    tool_call_accuracy: float | None  # and of those whose reference calls tools
    tokens_per_pass: float  # the prefill counts as a pass, so plain decoding makes exactly 1
    tokens_per_second: float  # with the prefill, and without compiling
    answers: int
    new_tokens: int


class Verdict(NamedTuple):
    """Whether an answer is right. A reference that calls tools is judged by its calls alone."""

    exact_match: bool | None = None
    tool_calls_match: bool | None = None

    @classmethod
    def of(cls, answer: Generation, reference: Message | None, pattern: re.Pattern[str] | None = None) -> "Verdict":
        if reference is None:
            return cls()
        message = answer.message or {"content": answer.text}
        if wanted := calls_of(reference):
            return cls(tool_calls_match=same_calls(calls_of(message), wanted))
        ours, theirs = (compared_part(x["content"] or "", pattern) for x in (message, reference))
        return cls(exact_match=ours == theirs and not calls_of(message))

    @staticmethod
    def shares(verdicts: Sequence["Verdict"]) -> dict[str, Any]:
        def share(field: int) -> float | None:
            judged = [verdict[field] for verdict in verdicts if verdict[field] is not None]
            return judged.count(True) / len(judged) if judged else None

        return {"exact_match": share(0), "tool_call_accuracy": share(1)}


class Judged(NamedTuple):
    question: Question
    answer: Generation
    verdict: Verdict

    def as_row(self) -> dict[str, Any]:
        """Its line of --output."""
        asked = self.question.asked
        reference = self.question.reference or {}
        message = self.answer.message or {}
        row = {
            "prompt": asked if isinstance(asked, str) else asked.messages,
            "answer": self.answer.text,
            "reference": reference.get("content"),
            "exact_match": self.verdict.exact_match,
            "stopped": self.answer.stopped,
            "passes": self.answer.passes,
        }
        if "tool_calls" in reference or "tool_calls" in message:
            row["tool_calls"] = [call._asdict() for call in calls_of(message)]
            row["reference_tool_calls"] = [call._asdict() for call in calls_of(reference)]
            row["tool_calls_match"] = self.verdict.tool_calls_match
        return row


class AnswerScorer:
    """Scores a file's answers. The references are checked first, so a wrong pattern shows before the weights load."""

    def __init__(self, prompts: PromptFile, pattern: str | None) -> None:
        self._prompts = prompts
        self._pattern = None if pattern is None else re.compile(pattern)
        texts = unanswered = 0
        for question in prompts.questions():
            unanswered += question.reference is None
            if question.reference and not calls_of(question.reference):
                texts += 1
                with located(question.place):
                    check_reference(question.reference["content"] or "", self._pattern)
        if pattern is not None and not texts:
            raise BlockzooError("--answer-pattern needs rows that end in an answer, and none does. Leave it out.")
        if 0 < unanswered < prompts.count:
            log.warning(
                "%d of %d questions have no answer in the data, so they are not judged.", unanswered, prompts.count
            )

    def __call__(
        self,
        generator: Generator,
        on_answer: Callable[[Judged], None],
        progress: Callable[[int, int], None] | None,
        *,
        traces: bool,
    ) -> AnswerScores:
        tokens = passes = unfinished = 0
        verdicts = []
        started_at = generator.seconds
        for done, (question, result) in enumerate(self._answers(generator, traces), 1):
            tokens += len(result.token_ids)
            passes += result.passes
            unfinished += not result.stopped
            verdicts.append(verdict := Verdict.of(result, question.reference, self._pattern))
            on_answer(Judged(question, result, verdict))
            if progress:
                progress(done, self._prompts.count)
        if unfinished and self._prompts.has_references:
            log.warning(
                "%d of %d answers reached --max-new-tokens, and are judged as they were cut. Raise it to let them end.",
                *(unfinished, self._prompts.count),
            )
        return AnswerScores(
            **Verdict.shares(verdicts),
            tokens_per_pass=tokens / passes,
            tokens_per_second=tokens / (generator.seconds - started_at),
            answers=self._prompts.count,
            new_tokens=tokens,
        )

    def _answers(self, generator: Generator, traces: bool) -> Iterator[tuple[Question, Generation]]:
        questions, again = tee(self._prompts.questions())
        requests = (x.request._replace(options=replace(x.request.options, trace=traces)) for x in again)
        return zip(questions, generator.answer(requests), strict=True)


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
