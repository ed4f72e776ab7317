"""Tokenize a chat, and find which tokens are the assistant's answers. The loss mask is built from those spans.

The chat is rendered whole, because with some templates the first k messages do not render as a prefix of all of them.
The rendering knows where each answer's own texts are. The span reaches from where the generation prompt ends, before
the first of them, to the token that closes the answer, after the last.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from blockzoo.data.chat.marks import REASONING_TAG, Part, split_reasoning
from blockzoo.data.chat.rendering import Rendering
from blockzoo.data.rows.cells import parse_cell
from blockzoo.data.rows.messages import Message
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError

Span = tuple[int, int]  # the index of the first token, and of the one after the last

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")


class EncodedChat(NamedTuple):
    token_ids: list[int]  # up to the end of the last span
    spans: list[Span]
    is_cut: bool  # later answers did not fit


class _Run(NamedTuple):
    """Parts of one message that follow each other in the text. A template may put a tool's result between two runs."""

    message: int
    numbers: list[int]  # of its parts
    start: int  # in characters
    end: int


def encode_chat(
    tokenizer: Tokenizer,
    rendering: Rendering,
    messages: Sequence[Message],
    first_scored: int = 0,
    max_length: float = math.inf,
) -> EncodedChat:
    """Tokenizes a chat. Answers before message `first_scored`, and those that end past `max_length`, get no span."""
    scored = {index for index in range(first_scored, len(messages)) if is_scored(messages[index])}
    for part in rendering.lost():
        if part.message in scored and _is_needed(part, messages[part.message]):
            raise _not_written(part)
    return _SpanFinder(tokenizer, rendering, messages, max_length).encode(scored)


def is_answer(message: Message) -> bool:
    """Whether a message is meant to be trained on. In OpenAI's format, "weight": 0 keeps one out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def is_scored(message: Message) -> bool:
    """Whether the message is an answer with text or calls. An empty one would teach the model to say nothing."""
    return is_answer(message) and bool(
        message.get("tool_calls") or split_reasoning(message["content"] or "")[1].strip()
    )


class _SpanFinder:
    def __init__(
        self, tokenizer: Tokenizer, rendering: Rendering, messages: Sequence[Message], max_length: float
    ) -> None:
        self._tokenizer = tokenizer
        self._rendering = rendering
        self._messages = messages
        self._text = rendering.text
        self._max_length = max_length
        self._ids, self._ends = tokenizer.encode_with_ends(self._text, enough=max_length + 1)
        self._runs = list(_runs(rendering))
        # Templates write the same between most turns. Looking at each such text once keeps the time linear.
        self._prompt_lengths: dict[tuple, int] = {}
        self._closing_lengths: dict[str, int] = {}

    def encode(self, scored: set[int]) -> EncodedChat:
        ids = self._ids
        spans = list[Span]()
        started = set()
        was_continued = False
        for at, run in enumerate(self._runs):
            if run.message not in scored:
                continue
            # Gemma writes a message's text after the results of its calls, and lets the next answer go on from it.
            is_continued = run.message in started and self._is_continued(at)
            last = bisect_left(self._ends, run.end) if is_continued else self._closing_token(at)
            if (end := last + 1) > self._max_length:
                return EncodedChat(ids[: spans[-1][1]] if spans else [], spans, is_cut=True)
            offset = run.start if run.message in started else self._answer_start(at)
            start = bisect_right(self._ends, offset)
            if was_continued:  # the two may share a token
                start = max(start, spans[-1][1])
            started.add(run.message)
            if end > len(ids):  # the template writes no closing token after the last answer
                ids = [*ids, self._tokenizer.eos_id]
            if not (spans[-1][1] if spans else 0) <= start < end or self._reaches_next_run(at, end):
                raise _not_written(self._rendering.parts[run.numbers[0]], "as a turn of its own")
            self._check_numbers(run, self._text[offset : self._next_start(at)])
            spans.append((start, end))
            was_continued = is_continued
        return EncodedChat(ids[: spans[-1][1]] if spans else [], spans, is_cut=False)

    def _answer_start(self, at: int) -> int:
        """The offset at which an answer starts: where the generation prompt ends, or stops matching the text."""
        run = self._runs[at]
        previous = self._runs[at - 1] if at else _Run(0, [], 0, 0)
        if run.message == 0:  # there is no prompt to render
            return run.start - _shared(self._rendering.parts[run.numbers[0]].head[::-1], self._text[: run.start][::-1])
        if previous.message > run.message:  # it follows results that it holds
            return run.start
        roles = (message["role"] for message in self._messages[previous.message : run.message])
        key = (self._text[previous.end : run.start], *roles)
        if key not in self._prompt_lengths:
            self._prompt_lengths[key] = self._prompt_end(at) - previous.end
        return previous.end + min(max(self._prompt_lengths[key], 0), run.start - previous.end)

    def _prompt_end(self, at: int) -> int:
        rendering = self._rendering
        run = self._runs[at]
        prompt = rendering.text_of_first(run.message, as_prompt=True)
        if self._text.startswith(prompt):
            return len(prompt)
        # A template may render earlier turns differently in a prompt. So compare only what follows the last part.
        in_prompt = rendering.places_in_first(run.message, prompt, as_prompt=True)
        for number in (number for earlier in self._runs[:at][::-1] for number in earlier.numbers[::-1]):
            if number in in_prompt:
                offset = rendering.places[number].end
                ending = prompt[in_prompt[number].end :]
                length = _shared(ending, self._text, offset)
                # Half of a tag is no match: the answer may merely open with the same bracket.
                halves = (tag.start() for tag in REASONING_TAG.finditer(ending) if tag.start() < length < tag.end())
                return offset + next(halves, length)
        return _shared(prompt, self._text)

    def _closing_token(self, at: int) -> int:
        """The index of the token that closes a run, such as <|im_end|>, or `len(ids)` if the text ends without one."""
        run = self._runs[at]
        last = self._rendering.parts[run.numbers[-1]]
        if last.kind != "content":
            return self._token_after_calls(at)
        after = self._text[run.end : self._next_start(at)]
        past_blanks = bisect_right(self._ends, run.end + len(after) - len(after.lstrip()))
        if past_blanks < len(self._ids) and self._ids[past_blanks] in self._tokenizer.added_tokens:
            return past_blanks
        return bisect_right(self._ends, run.end + _shared(last.tail, after))

    def _token_after_calls(self, at: int) -> int:
        """The index of the token that closes a run of tool calls: a stop token, or the last before the next message."""
        run = self._runs[at]
        ids = self._ids
        ends = self._ends
        between = range(bisect_right(ends, run.end), bisect_right(ends, self._next_start(at)))
        stop = next((token for token in between if ids[token] in self._tokenizer.stop_ids), None)
        next_message = self._runs[at + 1].message if at + 1 < len(self._runs) else len(self._messages)
        if stop is not None and next_message == run.message + 1:
            return stop
        if between.stop == len(ids) > self._max_length:  # the tokens were cut off before its end
            return len(ids)
        own_end = run.end + self._closing_length(at)
        last = max(bisect_right(ends, own_end) - 1, bisect_left(ends, run.end))
        if stop is not None and stop <= last + 1:  # some templates close a call with the first token of its result
            return stop
        is_closed = self._tokenizer.spelled_special(self._tokenizer.decode([ids[last]]))
        return last if is_closed or run.message + 1 < len(self._messages) else len(ids)

    def _closing_length(self, at: int) -> int:
        """How much of the text after a run is there too when the chat ends with that message."""
        rendering = self._rendering
        run = self._runs[at]
        after = self._text[run.end : self._next_start(at)]
        if after not in self._closing_lengths:
            text = rendering.text_of_first(run.message + 1, as_prompt=False)
            place = rendering.places_in_first(run.message + 1, text, as_prompt=False).get(run.numbers[-1])
            if place is None:
                raise _not_written(rendering.parts[run.numbers[-1]], "as a turn of its own")
            self._closing_lengths[after] = len(after[: _shared(text[place.end :], after)].rstrip())
        return self._closing_lengths[after]

    def _is_continued(self, at: int) -> bool:
        """Whether the next answer starts before any token has closed this run."""
        return (
            at + 1 < len(self._runs)
            and self._messages[self._runs[at + 1].message]["role"] == "assistant"
            and bisect_right(self._ends, self._answer_start(at + 1)) <= self._closing_token(at)
        )

    def _next_start(self, at: int) -> int:
        return self._runs[at + 1].start if at + 1 < len(self._runs) else len(self._text)

    def _reaches_next_run(self, at: int, end: int) -> bool:
        """Whether the closing token is one of the next message's own."""
        return at + 1 < len(self._runs) and end > 1 and self._ends[end - 2] >= self._next_start(at)

    def _check_numbers(self, run: _Run, written: str) -> None:
        """Refuses a call whose numeric arguments are not written. Numbers carry no marks, so they are searched for."""
        names = [self._rendering.parts[number] for number in run.numbers]
        if name := next((part for part in names if part.kind == "name"), None):
            given = [parse_cell(call["function"]["arguments"]) for call in self._messages[run.message]["tool_calls"]]
            # A search for each would take quadratic time. It is only for numbers that run into the text beside them.
            doubtful = set(map(str, _numbers(given))) - set(_NUMBER.findall(written))
            if any(number not in written for number in doubtful):
                raise _not_written(name._replace(kind="argument"))


def _runs(rendering: Rendering) -> Iterator[_Run]:
    in_order = sorted(rendering.places, key=rendering.places.__getitem__)
    for message, group in groupby(in_order, key=lambda number: rendering.parts[number].message):
        numbers = list(group)
        yield _Run(message, numbers, rendering.places[numbers[0]].start, rendering.places[numbers[-1]].end)


def _is_needed(part: Part, message: Message) -> bool:
    """Whether an answer without this part is refused. Lost reasoning, and lost text beside calls, are only counted."""
    return part.kind in ("name", "argument") or (part.kind == "content" and "tool_calls" not in message)


def _numbers(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers(item)
    elif type(value) in (int, float) and math.isfinite(value):
        yield value


def _shared(first: str, second: str, offset: int = 0) -> int:
    """The length of the prefix that `first` shares with `second[offset:]`."""
    return len(commonprefix([first, second[offset : offset + len(first)]]))


def _not_written(part: Part, how: str = "whole") -> BlockzooError:
    if part.kind in ("name", "argument"):
        what = f"its tool call to {part.text!r}" if part.kind == "name" else "the arguments of its tool calls"
        return BlockzooError(
            f"Message {part.message + 1} is an answer, but the chat template does not write {what} {how}. "
            "Use a model or a chat_template.jinja that writes such calls. Some write only one call a message."
        )
    return BlockzooError(
        f"Message {part.message + 1} is an answer, but the chat template does not write it {how}. "
        "Check the order of the roles, or give the row as prompt and completion strings."
    )
