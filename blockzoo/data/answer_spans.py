"""Find the answers in a rendered chat.

A chat is rendered whole, once, since the first k messages need not render as a prefix of it. Templates do not mark
answers, and searching for an answer's text goes wrong when the user said the same. So each answer is found by
rendering the chat again with a marker in its place: what stands before and after the marker is not the answer.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os.path import commonprefix
from typing import Any

from blockzoo.data.chat_template import Message
from blockzoo.data.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError

Span = tuple[int, int]  # start and end, exclusive
Render = Callable[..., str]

_MARKER = "\ue000blockzoo\ue001"
_MARKED_ANSWER = {"role": "assistant", "content": _MARKER}


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    first_scored: int = 0,
    variables: Mapping[str, Any] | None = None,
    max_length: float = math.inf,
) -> tuple[list[int], list[Span]]:
    """Token ids up to the end of the last answer, and the spans of the answers from message `first_scored` on.

    The search stops with the first answer that ends past `max_length`.
    """
    render: Render = partial(tokenizer.require_template().render, **variables or {})
    text = render(messages)
    ids, ends = tokenizer.encode_with_ends(text)
    spans: list[Span] = []
    for index in range(first_scored, len(messages)):
        if not is_answer(messages[index]):
            continue
        before, after = _split(render([*messages[:index], _MARKED_ANSWER, *messages[index + 1 :]]), index)
        start = bisect_right(ends, _answer_start(render, messages, index, text, before))
        end = _closing_token(tokenizer, ids, ends, text, after, index) + 1
        if end > len(ids):  # the template leaves the last answer open
            ids.append(tokenizer.eos_id)
        if not (spans[-1][1] if spans else 0) <= start < end:
            raise _not_found(index)
        spans.append((start, end))
        if end > max_length:
            break
    return ids[: spans[-1][1]] if spans else ids, spans


def is_answer(message: Message) -> bool:
    """A weight of 0 is OpenAI's way to show an answer without teaching it."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _answer_start(render: Render, messages: Sequence[Message], index: int, text: str, before: str) -> int:
    """Where in the text the generation prompt ends, or stops matching."""
    if index == 0:
        return len(before)
    prompt = render(messages[:index], add_generation_prompt=True)
    if text.startswith(prompt):
        return len(prompt)
    # The two may differ in earlier turns already, so compare them from the end of the previous message on.
    history = [*messages[: index - 1], {**messages[index - 1], "content": _MARKER}]
    asked = render(history, add_generation_prompt=True).rpartition(_MARKER)[2]
    written = _split(render([*history, _MARKED_ANSWER, *messages[index + 1 :]]), index)[0].rpartition(_MARKER)[2]
    start = len(before) - len(written) + len(commonprefix([asked, written]))
    return len(commonprefix([text, before[:start]]))


def _closing_token(tokenizer: Tokenizer, ids: list[int], ends: list[int], text: str, after: str, index: int) -> int:
    """The index of the token that ends an answer, given the text that follows its content."""
    shared = len(commonprefix([text[::-1], after[::-1]]))
    if shared < len(after):
        # A tool call may close with another token than a plain answer does. Anything more is not understood.
        first_end = tokenizer.encode_with_ends(after)[1][0]
        if shared < len(after) - first_end:
            raise _not_found(index)
        return bisect_left(ends, len(text) - len(after) + first_end)
    past_spaces = bisect_right(ends, len(text) - len(after.lstrip()))
    if past_spaces < len(ids) and ids[past_spaces] in tokenizer.added_tokens:
        return past_spaces
    return bisect_right(ends, len(text) - len(after))


def _split(marked: str, index: int) -> tuple[str, str]:
    before, marker, after = marked.rpartition(_MARKER)
    if not marker:
        raise _not_found(index)
    return before, after


def _not_found(index: int) -> BlockzooError:
    return BlockzooError(
        f"Message {index + 1} is an answer, but the chat template does not write it as a turn of its own. "
        "Check the order of the roles, or give the row as prompt and completion strings."
    )
