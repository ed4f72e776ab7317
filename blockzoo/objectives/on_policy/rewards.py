"""Rewards: a number for each answer to one prompt. A user's function is called as TRL calls it."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial
from threading import Thread
from types import SimpleNamespace
from typing import Any

import numpy as np

from blockzoo.data.batches.prompt_loader import TrainingPrompt
from blockzoo.data.chat.marks import split_reasoning
from blockzoo.errors import BlockzooError, located, some
from blockzoo.generation.answer_scores import check_reference, compared_part
from blockzoo.generation.results import Generation
from blockzoo.options.functions import find_function

_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")


def exact_match(answer: str, reference: str, pattern: re.Pattern[str] | None) -> bool:
    return compared_part(answer, pattern) == compared_part(reference, pattern)


def is_json(answer: str, *_: object) -> bool:
    """Whether the answer is a JSON object or array. A model would soon find that a single digit is JSON too."""
    try:
        return isinstance(json.loads(split_reasoning(answer)[1], parse_constant=int), dict | list)  # int refuses NaN
    except (ValueError, RecursionError):
        return False


BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match, "json": is_json}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One lasting loop for async rewards, whose HTTP clients are tied to it. A notebook has its own, hence a thread."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Reward:
    """The function that --reward names, with the checks of its arguments and results."""

    def __init__(self, name: str, answer_pattern: str | None) -> None:
        self._name = name
        self._function = find_function(name, BUILT_IN, "--reward")
        self._pattern = None if answer_pattern is None else re.compile(answer_pattern)
        self._columns: list[str] = []

    def prepare(self, prompts: Sequence[TrainingPrompt]) -> None:
        """Check that the function can score every row, and note their columns."""
        is_users = self._name not in BUILT_IN
        for prompt in prompts:
            with located(prompt.place):
                if self._function is exact_match:
                    self._check_reference(prompt.reference)
                if is_users and (taken := next(filter(prompt.row.__contains__, _OWN_ARGUMENTS), None)):
                    raise BlockzooError(f"A reward function gets an argument {taken!r} of its own. Rename that column.")
        self._columns = list({key: None for prompt in prompts for key in prompt.row if key != "prompt"})
        if is_users:
            self._check_signature()

    def __call__(self, prompt: TrainingPrompt, answers: Sequence[Generation], step: int, steps: int) -> np.ndarray:
        if self._name in BUILT_IN:
            return np.array([self._function(answer.text, prompt.reference, self._pattern) for answer in answers], float)
        failed = partial(self._failure, prompt)
        try:
            state = SimpleNamespace(global_step=step - 1, max_steps=steps)
            rewards = self._function(**self._arguments(prompt, answers), trainer_state=state)
            if inspect.iscoroutine(rewards):
                rewards = asyncio.run_coroutine_threadsafe(rewards, _event_loop()).result()
        except (Exception, SystemExit) as error:  # a user's code may raise anything
            raise failed(f"raised {error!r}") from error
        try:
            numbers = [math.nan if reward is None else float(reward) for reward in rewards]
        except (TypeError, ValueError, OverflowError):
            numbers = []
        if len(numbers) != len(answers) or isinstance(rewards, str | dict):
            raise failed(f"gave {rewards!r:.200}, and not a list of {len(answers)} numbers, one for each answer")
        for number, answer in zip(numbers, answers, strict=True):
            if not abs(number) <= np.finfo(np.float32).max:
                raise failed(f"gave None or a number that is not finite ({number}) for the answer {answer.text!r:.200}")
        return np.array(numbers)

    def _arguments(self, prompt: TrainingPrompt, answers: Sequence[Generation]) -> dict[str, list]:
        """The function's arguments: lists with an item for each answer. They are copies, so it may change them."""
        asked = prompt.asked
        texts = [answer.text for answer in answers]
        shared = {str(key): prompt.row.get(key) for key in self._columns}
        shared["prompts"] = asked if isinstance(asked, str) else list(map(dict, asked.messages))
        return {name: [deepcopy(value) for _ in answers] for name, value in shared.items()} | {
            "completions": [x if isinstance(asked, str) else [{"role": "assistant", "content": x}] for x in texts],
            "completion_ids": [list(answer.token_ids) for answer in answers],
        }

    def _check_signature(self) -> None:
        try:
            inspect.signature(self._function).bind(**dict.fromkeys([*map(str, self._columns), *_OWN_ARGUMENTS]))
        except (TypeError, ValueError) as error:
            raise BlockzooError(
                f"--reward {self._name} cannot be called as TRL calls it: {error}. "
                f"Give it **kwargs, and name only these arguments: {some([*_OWN_ARGUMENTS, *self._columns], 20)}."
            ) from None

    def _check_reference(self, reference: str | None) -> None:
        if reference is None:
            raise BlockzooError(
                "--reward exact_match needs an answer in each row, and this has none. "
                "If it stands in another column, map that, as in --columns completion=answer."
            )
        check_reference(reference, self._pattern)

    def _failure(self, prompt: TrainingPrompt, fault: str) -> BlockzooError:
        return BlockzooError(f"{prompt.place}: --reward {self._name} {fault}. Mend the function.")
