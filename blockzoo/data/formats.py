"""Recognise the format of a row of data by its keys, and parse the row into a `Record`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockzoo.data.chat_template import Message
from blockzoo.data.messages import parse_cell, plain_keys, plain_name, read_messages, refuse_unsupported, text_of
from blockzoo.errors import BlockzooError, some

MAX_ROW = 2**24  # characters
MAX_DEPTH = 64
TOO_LARGE = (
    f"The row is larger than the limit of {MAX_ROW:,} characters. "
    "Split it, save many rows as JSON Lines, or give a long text as a .txt file."
)
TOO_DEEP = f"The row nests deeper than the limit of {MAX_DEPTH} levels. Flatten it."
FORMATS_HINT = (
    "Use 'messages', 'prompt' and 'completion', 'text', Alpaca's or ShareGPT's keys, "
    "or map yours, as in --columns prompt=question,completion=answer."
)
_FORMATS = ("messages", "conversations", "prompt", "instruction", "text")  # the key that identifies each format
_ANSWER_KEYS = {"prompt": "completion", "instruction": "output"}  # for the formats that keep the answer apart

Columns = Mapping[str, str]  # --columns: from a key of ours to the name that the data uses for it


@dataclass(frozen=True)
class Document:
    pieces: Iterable[str]  # the text in pieces, so that a large file is never in memory whole


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_scored: int = 0  # a message's index; answers before it count as prompt, and are not scored
    variables: dict[str, Any] = field(default_factory=dict)  # passed to the chat template, such as `tools`


Record = Document | Completion | Chat


def has_format(keys: Iterable[object], columns: Columns) -> bool:
    """Whether the keys include all that `columns` names or, without `columns`, the key of a known format."""
    names = set(map(plain_name, keys))
    return names >= set(map(plain_name, columns.values())) if columns else not names.isdisjoint(_FORMATS)


def recognise(row: object, columns: Columns, *, needs_answer: bool = True) -> Record:
    """Parses a row. With `needs_answer`, a prompt that has other keys beside it, but no answer's key, is refused."""
    if isinstance(row, Document):
        return row
    if not isinstance(row, Mapping):
        raise BlockzooError(f'A row must be an object such as {{"text": "..."}}, not a {type(row).__name__}.')
    _check_size(row)
    named = plain_keys(row)
    if missing := [name for name in columns.values() if plain_name(name) not in named]:
        raise BlockzooError(f"--columns names {missing[0]!r}, and the row has only {some(list(row))}. Correct it.")
    fields = {key: value for key, value in named.items() if key not in map(plain_name, columns.values())}
    fields |= {ours: named[plain_name(theirs)] for ours, theirs in columns.items()}
    refuse_unsupported(key for key, value in fields.items() if not _is_blank(value))
    if isinstance(fields.get("label"), bool) and "completion" in fields:
        raise BlockzooError(
            "A true or false 'label' marks preference data, which is not supported. Keep the good rows."
        )

    formats = [key for key in _FORMATS if key in columns] or [key for key in _FORMATS if key in fields]
    formats = [key for key in formats if not _is_blank(fields[key])] or formats[:1]
    # Prefer the formats whose answer is present too. A lone 'prompt' beside a whole chat is only metadata.
    complete = [key for key in formats if _ANSWER_KEYS.get(key, key) in fields]
    if not complete and (not formats or (needs_answer and len(fields) > 1)):
        raise BlockzooError(f"The row has the keys {some(list(row)) or 'none'}. {FORMATS_HINT}")
    if complete == ["text"] and any(str(fields[key]).strip() not in str(fields["text"]) for key in formats):
        # The text does not contain the prompt, so it may be the answer to it. That is refused below as ambiguous.
        complete = formats[::-1]
    key, *others = complete or formats
    record = _parse(key, fields)
    # Data sets often add a 'text' that is the same row, rendered. Such a text contains the last answer, and is ignored.
    if others and not (others == ["text"] and _last_text(record) in text_of(fields["text"], "text")):
        raise BlockzooError(f"The row has both {key!r} and {others[0]!r}. Choose one, as in --columns {key}={key}.")
    return record


def _parse(key: str, fields: dict[str, Any]) -> Record:
    """Parses a row in the format that `key` identifies."""

    def text(name: str) -> str:
        return "" if fields.get(name) is None else text_of(fields[name], name)

    if key == "text":
        return Document([text("text")])
    if key == "prompt":
        if not _is_conversation(fields["prompt"]):
            if text("system"):
                raise BlockzooError(
                    "A prompt that is a string gets no template, so 'system' would be lost. Use 'messages'."
                )
            return Completion(text_of(fields[key], key), text("completion"))
        prompt = _with_system(text("system"), read_messages(fields["prompt"]))
        answer = [] if _is_blank(fields.get("completion")) else read_messages(fields["completion"])
        return Chat(prompt + answer, len(prompt), _template_variables(fields))
    if key == "instruction":
        question = "\n\n".join(part for part in (text_of(fields[key], key), text("input")) if part.strip())
        turns = [*_history(fields), question, *([text("output")] if text("output") else [])]
        messages: list[Message] = [
            {"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)
        ]
    else:
        messages = [] if _is_blank(fields[key]) else read_messages(fields[key])
    return Chat(_with_system(text("system"), messages), variables=_template_variables(fields))


def _with_system(system: str, messages: list[Message]) -> list[Message]:
    """The messages with the system prompt in front, unless they are empty or start with one already."""
    is_wanted = system and messages and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if is_wanted else messages


def _history(fields: dict[str, Any]) -> list[str]:
    """Alpaca's 'history' as a flat list: question, answer, question, answer and so on."""
    pairs = parse_cell(fields.get("history")) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BlockzooError("'history' must be a list of [question, answer] pairs.")
    return [text_of(turn, "history") for pair in pairs for turn in pair]


def _template_variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = parse_cell(fields.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "add_generation_prompt"}:
        raise BlockzooError("'chat_template_kwargs' must be an object of the template's own variables.")
    tools = parse_cell(fields.get("tools"))
    return variables | ({"tools": tools} if tools else {})


def _is_conversation(value: Any) -> bool:
    value = parse_cell(value)
    return isinstance(value, list) and any(isinstance(item, Mapping) and "role" in plain_keys(item) for item in value)


def _last_text(record: Record) -> str:
    """The last message or the completion. Without either, a NUL character, which ordinary text does not contain."""
    if isinstance(record, Chat) and record.messages:
        return record.messages[-1]["content"].strip()
    return record.completion.strip() if isinstance(record, Completion) else "\0"


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _check_size(row: Mapping) -> None:
    """Refuses a row that is too large or nests too deeply. It goes level by level, so it needs no recursion."""
    level: list[Any] = [row]
    size = 0
    for _ in range(MAX_DEPTH):
        size += sum(len(item) for item in level if isinstance(item, str | list | tuple | Mapping))
        if size > MAX_ROW:
            raise BlockzooError(TOO_LARGE)
        nested = (
            item.values() if isinstance(item, Mapping) else item
            for item in level
            if isinstance(item, list | tuple | Mapping)
        )
        if not (level := [child for children in nested for child in children]):
            return
    raise BlockzooError(TOO_DEEP)
