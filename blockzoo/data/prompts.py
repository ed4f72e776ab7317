"""Turn a prompt, or the question in a row of data, into token ids, and generated answers into a new row."""

import logging
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from blockzoo.data.chat.omissions import lost_parts
from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.chat.spans import is_answer, is_scored
from blockzoo.data.rows.formats import Chat, Completion, Document, Record
from blockzoo.data.rows.messages import Message, read_messages
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError

log = logging.getLogger(__name__)

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
# Yields each question and is sent the answer, or None to keep the row's own. Returns the new row.
Dialogue = Generator[str | Chat, Message | None, dict[str, Any]]


def as_chat(prompt: Prompt | Chat, *, raw: bool) -> Chat | None:
    """The prompt as a chat, unless it is token ids, or a string that is `raw`."""
    if isinstance(prompt, Chat):
        return prompt
    if isinstance(prompt, str):
        return None if raw else Chat([{"role": "user", "content": prompt}])
    if not isinstance(prompt, list | tuple | np.ndarray):
        raise BlockzooError(
            "Each prompt must be a string, a list of messages or a list of token ids. "
            "Put a single conversation in a list of its own."
        )
    return None if all(isinstance(token, int | np.integer) for token in prompt) else Chat(read_messages(prompt))


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool, variables: Mapping[str, Any] = {}
) -> list[int]:
    """Token ids for a string, a conversation or a list of ids. A string goes through the chat template unless `raw`.

    The template gets the `variables`, and those of the chat itself over them.
    """
    if (chat := as_chat(prompt, raw=raw)) is None:
        if isinstance(prompt, str):
            return tokenizer.encode(prompt, add_special_tokens=True)
        return tokenizer.checked(np.asarray(prompt).tolist())
    template = tokenizer.template_for_prompt()
    rendering = render_chat(template, chat.messages, {**variables, **chat.variables}, as_prompt=True)
    for lost in lost_parts(template, chat, rendering):
        if lost != "reasoning":  # templates cut that of earlier answers on purpose
            log.warning("The chat template leaves %s out of a prompt.", lost)
    return tokenizer.encode(rendering.text, add_special_tokens=False)


def lead_of(tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool) -> str:
    """The space that a template or tokenizer puts before a chat's answer, or "". It is no part of the answer."""
    return " " if as_chat(prompt, raw=raw) and tokenizer.opens_answers_with_space else ""


def question_of(record: Record, *, raw: bool) -> str | Chat:
    """The prompt in a record: all but its last answer. Plain text becomes a user's message, unless `raw`."""
    if isinstance(record, Completion | Document):
        text = record.prompt if isinstance(record, Completion) else "".join(record.pieces)
        return text if raw else Chat([{"role": "user", "content": text}])
    messages = record.messages[: record.first_scored or None]
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise BlockzooError("The row holds no message to answer. Add one from the user.")
    return _asking(record, messages)


def reference_of(record: Record) -> str | None:
    """The record's own answer to `question_of`, if it has one that is plain text."""
    if isinstance(record, Completion):
        return record.completion or None
    if not isinstance(record, Chat):
        return None
    asked = question_of(record, raw=False)
    assert isinstance(asked, Chat)
    answer = next(iter(record.messages[len(asked.messages) :]), None)
    return answer["content"] if answer and is_scored(answer) and "tool_calls" not in answer else None


def turns_of(record: Record, *, raw: bool) -> list[tuple[str | Chat, Message | None]]:
    """Each scored answer of a record, after the record's own history. A question at its end comes with None."""
    if not isinstance(record, Chat):
        text = reference_of(record)
        return [(question_of(record, raw=raw), None if text is None else {"role": "assistant", "content": text})]
    messages = record.messages
    scored = [index for index in range(max(record.first_scored, 1), len(messages)) if is_scored(messages[index])]
    turns: list[tuple[str | Chat, Message | None]] = [(_asking(record, messages[:at]), messages[at]) for at in scored]
    if not turns or (messages[-1]["role"] != "assistant" and "tool_calls" not in messages[scored[-1]]):
        turns.append((question_of(record, raw=raw), None))
    return turns


def has_empty_prompt(prompt: str | Chat) -> bool:
    texts = [prompt] if isinstance(prompt, str) else [x["content"] for x in prompt.messages if x["role"] == "user"]
    return not all((text or "").strip() for text in texts)


def is_answered(record: Record) -> bool:
    """Whether the record has an answer to score."""
    if isinstance(record, Chat):
        return any(map(is_scored, record.messages[record.first_scored :]))
    return isinstance(record, Completion) and bool(record.completion)


def answered_row(question: str | Chat, answer: Message) -> dict[str, Any]:
    """A row of training data with a generated answer. Earlier answers are not the model's, so they get weight 0."""
    if isinstance(question, str):
        return {"prompt": question, "completion": answer["content"]}
    history = ({**message, "weight": 0} if is_answer(message) else message for message in question.messages)
    return chat_row([*history, answer], question.variables)


def chat_row(messages: list[Message], variables: Mapping[str, Any]) -> dict[str, Any]:
    others = dict(variables)
    extras = {"tools": others.pop("tools", None), "chat_template_kwargs": others}
    return {"messages": messages} | {key: value for key, value in extras.items() if value}


def dialogue_of(record: Record, *, raw: bool) -> Dialogue:
    """Regenerates the answers of a row, one after another.

    The row's tool results belong to its own calls. So it ends early, at an answer that calls other functions.
    """
    if isinstance(record, Document):
        raise BlockzooError(
            "--regenerate answers prompts, and this is plain text. Give prompts, or leave the flag out."
        )
    if isinstance(record, Completion):
        question = question_of(record, raw=raw)
        answer = yield question
        return answered_row(question, answer or {"role": "assistant", "content": record.completion})
    given = record.messages
    if given and given[-1]["role"] != "assistant":
        given = [*given, {"role": "assistant", "content": ""}]
    messages: list[Message] = []
    for message in given:
        if len(messages) < record.first_scored:
            messages.append({**message, "weight": 0} if is_answer(message) else message)
        elif is_answer(message) and messages and (answer := (yield _asking(record, messages))):
            if _called(answer) != _called(message):
                return chat_row([*messages, answer], record.variables)
            messages.append(_with_ids_of(message, answer))
        else:
            messages.append(message)
    return chat_row(messages, record.variables)


def _asking(record: Chat, messages: Sequence[Message]) -> Chat:
    called = dict.fromkeys(name for message in record.messages for name in _called(message))
    return Chat(list(messages), variables=record.variables, called=tuple(called))


def _called(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _with_ids_of(original: Message, answer: Message) -> Message:
    """The answer with the ids of the original's calls, to which the results refer."""
    pairs = zip(original.get("tool_calls", ()), answer.get("tool_calls", ()), strict=True)
    calls = [old | {"function": new["function"]} for old, new in pairs]
    return {**answer, "tool_calls": calls} if calls else answer
