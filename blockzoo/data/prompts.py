"""Turn a prompt, or the question in a row of data, into token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from blockzoo.data.answer_spans import is_answer
from blockzoo.data.formats import Chat, Completion, Document, Row
from blockzoo.data.messages import read_messages
from blockzoo.data.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool) -> list[int]:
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
    text = tokenizer.require_template().render(prompt.messages, add_generation_prompt=True, **prompt.variables)
    return tokenizer.encode(text, add_special_tokens=False)


def question_of(row: Row, *, raw: bool) -> str | Chat:
    """The row without its last answer. Plain text is a user's message, unless `raw`."""
    if isinstance(row, Completion | Document):
        text = row.prompt if isinstance(row, Completion) else "".join(row.pieces)
        return text if raw else Chat([{"role": "user", "content": text}])
    messages = row.messages[: row.first_scored or None]
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if not messages:
        raise BlockzooError("The row holds no message to answer. Add one from the user.")
    return Chat(messages, variables=row.variables)


def is_answered(row: Row) -> bool:
    if isinstance(row, Chat):
        return any(map(is_answer, row.messages[row.first_scored :]))
    return isinstance(row, Completion) and bool(row.completion)


def answered_row(question: str | Chat, answer: str) -> dict[str, Any]:
    """A row that `train` reads. Earlier answers are not the model's, so they are shown but not taught."""
    if isinstance(question, str):
        return {"prompt": question, "completion": answer}
    variables = dict(question.variables)
    extras = {"tools": variables.pop("tools", None), "chat_template_kwargs": variables}
    history = ({**message, "weight": 0} if is_answer(message) else message for message in question.messages)
    messages = [*history, {"role": "assistant", "content": answer}]
    return {"messages": messages} | {key: value for key, value in extras.items() if value}
