"""A row of data whose answers are written anew, one after another."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

from blockzoo.data.chat.spans import is_answer
from blockzoo.data.prompts import answered_row, chat_row, question_of
from blockzoo.data.rows.formats import Chat, Completion, Document, Record
from blockzoo.data.rows.messages import Message
from blockzoo.errors import BlockzooError

# It yields each question and is sent the answer, or None to keep the row's own. It returns the new row.
Dialogue = Generator[str | Chat, str | None, dict[str, Any]]


def dialogue_of(record: Record, *, raw: bool) -> Dialogue:
    if isinstance(record, Document):
        raise BlockzooError(
            "--regenerate answers prompts, and this is plain text. Give prompts, or leave the flag out."
        )
    if isinstance(record, Completion):
        question = question_of(record, raw=raw)
        answer = yield question
        return answered_row(question, record.completion if answer is None else answer)
    messages: list[Message] = []
    for message in _with_last_answer(record):
        if len(messages) < record.first_scored:
            messages.append({**message, "weight": 0} if is_answer(message) else message)
        elif is_answer(message) and messages and not message.get("tool_calls"):  # the results that follow are of those
            answer = yield replace(record, messages=list(messages))
            messages.append(message if answer is None else {"role": "assistant", "content": answer})
        else:
            messages.append(message)
    return chat_row(messages, record.variables)


def _with_last_answer(chat: Chat) -> list[Message]:
    is_open = chat.messages and chat.messages[-1]["role"] != "assistant"
    return [*chat.messages, {"role": "assistant", "content": ""}] if is_open else chat.messages
