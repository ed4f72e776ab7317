"""Tokenize a chat, and find which tokens are the assistant's answers. The loss mask is built from those spans.

The chat is rendered whole, because with some templates the first k messages do not render as a prefix of all of them.
Templates do not mark answers, and searching for an answer's text goes wrong when the user wrote the same text. So the
chat is rendered again for each answer, with a marker in the answer's place. The text before and after the marker
shows where the answer starts and ends.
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

Span = tuple[int, int]  # the index of the first token, and of the one after the last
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
    """Returns the token ids up to the end of the last answer, and the spans of the answers.

    Answers before the message `first_scored` get no span. The search stops after the first that ends past `max_length`.
    """
    render: Render = partial(tokenizer.require_template().render, **variables or {})
    text = render(messages)
    ids, ends = tokenizer.encode_with_ends(text)
    spans: list[Span] = []
    for index in range(first_scored, len(messages)):
        if not is_answer(messages[index]):
            continue
        before, after = _split_at_marker(render([*messages[:index], _MARKED_ANSWER, *messages[index + 1 :]]), index)
        start = bisect_right(ends, _answer_start(render, messages, index, text, before))
        end = _closing_token(tokenizer, ids, ends, text, after, index) + 1
        if end > len(ids):  # the template writes no closing token after the last answer
            ids.append(tokenizer.eos_id)
        if not (spans[-1][1] if spans else 0) <= start < end:
            raise _not_found(index)
        spans.append((start, end))
        if end > max_length:
            break
    return ids[: spans[-1][1]] if spans else ids, spans


def is_answer(message: Message) -> bool:
    """Whether a message is trained on. In OpenAI's format, "weight": 0 keeps an assistant turn out of the loss."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _answer_start(render: Render, messages: Sequence[Message], index: int, text: str, before: str) -> int:
    """The offset in `text` at which an answer starts: where the generation prompt ends, or stops matching `text`.

    `before` is what the template writes ahead of the answer's content.
    """
    if index == 0:
        return len(before)
    prompt = render(messages[:index], add_generation_prompt=True)
    if text.startswith(prompt):
        return len(prompt)
    # A template may render earlier turns differently in a prompt than in the whole chat. So put a marker in the
    # previous message too, and compare only what the two renderings write after it.
    history = [*messages[: index - 1], {**messages[index - 1], "content": _MARKER}]
    in_prompt = render(history, add_generation_prompt=True).rpartition(_MARKER)[2]
    in_chat = _split_at_marker(render([*history, _MARKED_ANSWER, *messages[index + 1 :]]), index)[0].rpartition(
        _MARKER
    )[2]
    start = len(before) - len(in_chat) + len(commonprefix([in_prompt, in_chat]))
    return len(commonprefix([text, before[:start]]))


def _closing_token(tokenizer: Tokenizer, ids: list[int], ends: list[int], text: str, after: str, index: int) -> int:
    """The index of the token that closes an answer, such as <|im_end|>, or `len(ids)` if the text ends without one.

    `ends` is the offset in `text` at which each token ends. `after` is the text that follows the answer's content.
    """
    common_suffix = len(commonprefix([text[::-1], after[::-1]]))
    if common_suffix < len(after):
        # A tool call may close with a different token than a plain answer. Any larger difference is refused.
        first_end = tokenizer.encode_with_ends(after)[1][0]
        if common_suffix < len(after) - first_end:
            raise _not_found(index)
        return bisect_left(ends, len(text) - len(after) + first_end)
    past_spaces = bisect_right(ends, len(text) - len(after.lstrip()))
    if past_spaces < len(ids) and ids[past_spaces] in tokenizer.added_tokens:
        return past_spaces
    return bisect_right(ends, len(text) - len(after))


def _split_at_marker(marked: str, index: int) -> tuple[str, str]:
    before, marker, after = marked.rpartition(_MARKER)
    if not marker:
        raise _not_found(index)
    return before, after


def _not_found(index: int) -> BlockzooError:
    return BlockzooError(
        f"Message {index + 1} is an answer, but the chat template does not write it as a turn of its own. "
        "Check the order of the roles, or give the row as prompt and completion strings."
    )
