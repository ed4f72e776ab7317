"""Turn a prompt, or the question in a row of data, into token ids, and generated answers into a new row."""

import logging
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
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
Dialogue = Generator[str | Chat, str | None, dict[str, Any]]


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool, variables: Mapping[str, Any] = {}
) -> list[int]:
    """Token ids for a string, a conversation or a list of ids. A string goes through the chat template unless `raw`.

    The template gets the `variables`, and those of the chat itself over them.
    """
    if isinstance(prompt, str):
        if raw:
            return tokenizer.encode(prompt, add_special_tokens=True)
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Chat):
        if not isinstance(prompt, list | tuple | np.ndarray):
            raise BlockzooError(
                "Each prompt must be a string, a list of messages or a list of token ids. "
                "Put a single conversation in a list of its own."
            )
        if all(isinstance(token, int | np.integer) for token in prompt):
            return tokenizer.checked(np.asarray(prompt).tolist())
        prompt = Chat(read_messages(prompt))
    template = tokenizer.template_for_prompt()
    rendering = render_chat(template, prompt.messages, {**variables, **prompt.variables}, as_prompt=True)
    for lost in lost_parts(template, prompt, rendering):
        if lost != "reasoning":  # templates cut that of earlier answers on purpose
            log.warning("The chat template leaves %s out of a prompt.", lost)
    return tokenizer.encode(rendering.text, add_special_tokens=False)


def lead_of(tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool) -> str:
    """The space that a template or tokenizer puts before a chat's answer, or "". It is no part of the answer."""
    if isinstance(prompt, str):
        is_chat = not raw
    else:
        is_chat = isinstance(prompt, Chat) or not all(isinstance(token, int | np.integer) for token in prompt)
    return " " if is_chat and tokenizer.opens_answers_with_space else ""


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
    return Chat(messages, variables=record.variables)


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


def has_empty_prompt(prompt: str | Chat) -> bool:
    texts = [prompt] if isinstance(prompt, str) else [x["content"] for x in prompt.messages if x["role"] == "user"]
    return not all((text or "").strip() for text in texts)


def is_answered(record: Record) -> bool:
    """Whether the record has an answer to score."""
    if isinstance(record, Chat):
        return any(map(is_scored, record.messages[record.first_scored :]))
    return isinstance(record, Completion) and bool(record.completion)


def answered_row(question: str | Chat, answer: str) -> dict[str, Any]:
    """A row of training data with a generated answer. Earlier answers are not the model's, so they get weight 0."""
    if isinstance(question, str):
        return {"prompt": question, "completion": answer}
    history = ({**message, "weight": 0} if is_answer(message) else message for message in question.messages)
    return chat_row([*history, {"role": "assistant", "content": answer}], question.variables)


def chat_row(messages: list[Message], variables: Mapping[str, Any]) -> dict[str, Any]:
    others = dict(variables)
    extras = {"tools": others.pop("tools", None), "chat_template_kwargs": others}
    return {"messages": messages} | {key: value for key, value in extras.items() if value}


def dialogue_of(record: Record, *, raw: bool) -> Dialogue:
    """Regenerates the answers of a row, one after another."""
    if isinstance(record, Document):
        raise BlockzooError(
            "--regenerate answers prompts, and this is plain text. Give prompts, or leave the flag out."
        )
    if isinstance(record, Completion):
        question = question_of(record, raw=raw)
        answer = yield question
        return answered_row(question, record.completion if answer is None else answer)
    given = record.messages
    if given and given[-1]["role"] != "assistant":
        given = [*given, {"role": "assistant", "content": ""}]
    messages: list[Message] = []
    for message in given:
        if len(messages) < record.first_scored:
            messages.append({**message, "weight": 0} if is_answer(message) else message)
        elif is_answer(message) and messages and not message.get("tool_calls"):  # tool results refer to these calls
            answer = yield replace(record, messages=list(messages))
            messages.append(message if answer is None else {"role": "assistant", "content": answer})
        else:
            messages.append(message)
    return chat_row(messages, record.variables)
