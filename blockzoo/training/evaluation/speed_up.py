"""What a model gains from its own head: held-out questions, answered one at a time with and without drafts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from blockzoo.data.batches.store import ExampleStore
from blockzoo.data.example import Example
from blockzoo.generation.answer_scores import compared_part
from blockzoo.generation.decoders.policy import NamedSchedule
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

_MAX_QUESTIONS = 32
_OVERRUN = 16  # tokens past its reference's length, where an answer is cut


@dataclass(frozen=True, kw_only=True)
class SpeedUp:
    answers: int
    compared: int  # those whose reference fits in --max-new-tokens; plain text has none
    exact_match: float | None  # the share of those that equal their reference as text, with any calls
    same_answers: int  # with drafts as without; they differ only by rounding
    tokens_per_pass: float  # with the prefill as a pass
    tokens_per_second: float
    speed_up: float  # over plain decoding
    head_tokens_per_pass: float  # with all slots and no prompt lookup, as in other engines
    best_drafts: int  # estimated for this device, from each slot's acceptance

    def describe(self) -> list[str]:
        quality = f"Of {self.answers} held-out answers, {self.same_answers} are the same with drafts as without."
        if self.exact_match is not None:
            which = "" if self.compared == self.answers else " that are short enough to compare"
            quality += f" {round(self.exact_match * self.compared)} of {self.compared}{which} equal the data's own."
        return [
            quality,
            f"At batch 1 it writes {self.tokens_per_pass:.2f} tokens a pass, and is {self.speed_up:.2f}x as fast as "
            "plain decoding.",
            f"The head alone, as other engines run it, gives {self.head_tokens_per_pass:.2f} tokens a pass. "
            f"The best number of drafts is {self.best_drafts}.",
        ]


def measure_speed_up(
    folder: Path,
    held_out: ExampleStore,
    max_new_tokens: int,
    opening: dict[str, Any],
    progress: Callable[[int, int], None],
) -> SpeedUp:
    """`opening` has the options with which the model is loaded."""
    options = Keywords(opening | {"batch_size": 1, "generation_config": False}, *GENERATION_GROUPS)
    setup = GenerationSetup(folder, options)
    model = setup.load_model()
    alone = setup.generator(model, uses_all_drafts=True)
    generators = (
        GenerationSetup(folder, options.replace(schedule="plain")).generator(model),
        setup.generator(model),
        alone,
    )
    questions = questions_of(setup, held_out, max_new_tokens)
    longest = max((request for request, _ in questions), key=lambda request: request.end)
    # A program's first run is slow. With another first token, it leaves nothing of use in the prefix cache.
    for generator in generators:
        list(generator.answer([longest._replace(prompt=[longest.prompt[-1], *longest.prompt[1:]])]))

    rounds = []
    for request, _ in questions:  # the generators take turns, so that a change in the machine's speed meets them all
        rounds.append([answer for generator in generators for answer in generator.answer([request])])
        progress(len(rounds), len(questions))
    plain, drafted, by_head = zip(*rounds, strict=True)
    judged = [
        compared_part(answer.text, None) == compared_part(reference, None)
        for answer, (_, reference) in zip(drafted, questions, strict=True)
        if reference is not None
    ]
    policy = alone.runner.policy
    assert isinstance(policy, NamedSchedule)
    return SpeedUp(
        answers=len(questions),
        compared=len(judged),
        exact_match=sum(judged) / len(judged) if judged else None,
        same_answers=sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(drafted, plain, strict=True)),
        tokens_per_pass=_tokens_per_pass(drafted),
        tokens_per_second=_speed(drafted),
        speed_up=_speed(drafted) / _speed(plain),
        head_tokens_per_pass=_tokens_per_pass(by_head),
        best_drafts=policy.best_count(model.backend),
    )


def prompt_length(example: Example) -> int:
    """The tokens before an example's last answer. Plain text has no prompt, so its first half serves."""
    start = example.answers[-1][0]
    return start if start > 1 else max(len(example.token_ids) // 2, 1)


def questions_of(
    setup: GenerationSetup, examples: Iterable[Example], max_new_tokens: int
) -> list[tuple[Request, str | None]]:
    """The first turns of the examples. Every answer of a chat is one, since an agent's calls come before its last."""
    turns = (example.up_to(count + 1) for example in examples for count in range(len(example.answers)))
    return [_question(setup, turn, max_new_tokens) for turn in islice(turns, _MAX_QUESTIONS)]


def _question(setup: GenerationSetup, example: Example, max_new_tokens: int) -> tuple[Request, str | None]:
    """The request, and the example's own answer if it has one that the request has room for."""
    tokenizer = setup.metadata.tokenizer
    context = setup.metadata.config.longest_input
    length = min(prompt_length(example), context - 1)
    rest = example.token_ids[length:].tolist()
    answer = list(takewhile(lambda token: token not in tokenizer.stop_ids, rest))
    new_tokens = min(len(answer) + _OVERRUN, max_new_tokens, context - length)
    request = setup.requests.build(example.token_ids[:length].tolist(), 0)._replace(new_tokens=new_tokens)
    # A template may close an earlier answer with a token that does not stop the model, which would then write on.
    is_judged = length == example.answers[-1][0] and len(answer) < min(new_tokens, len(rest))
    return request, tokenizer.decode_after(answer) if is_judged else None


def _tokens_per_pass(answers: tuple[Generation, ...]) -> float:
    return sum(len(answer.token_ids) for answer in answers) / sum(answer.passes for answer in answers)


def _speed(answers: tuple[Generation, ...]) -> float:
    return sum(len(answer.token_ids) for answer in answers) / sum(answer.seconds for answer in answers)
