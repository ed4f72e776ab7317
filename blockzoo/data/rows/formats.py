"""Recognise the format of a row of data by its keys, and parse the row into a `Record`."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from blockzoo.data.rows.cells import (
    is_absent,
    is_blank,
    objects_in,
    opens_object,
    parse_cell,
    plain_keys,
    plain_name,
    text_of,
)
from blockzoo.data.rows.limits import check_size
from blockzoo.data.rows.messages import Message, read_messages, refuse_unsupported
from blockzoo.data.rows.tools import as_function, read_tools
from blockzoo.errors import BlockzooError, some

FORMATS_HINT = (
    "Use 'messages', 'prompt' and 'completion', 'text', Alpaca's or ShareGPT's keys, "
    "or map yours, as in --columns prompt=question,completion=answer."
)
_FORMATS = ("messages", "conversations", "prompt", "instruction", "text")  # the key that identifies each format
_ANSWER_KEYS = {"prompt": "completion", "instruction": "output"}  # for the formats that keep the answer apart

Columns = Mapping[str, str]  # --columns: from a key of ours to the name that the data uses for it


@dataclass(frozen=True)
class _Row:
    unread: tuple[str, ...] = field(default=(), kw_only=True)  # keys that hold something, and that the format lacks


@dataclass(frozen=True)
class Document(_Row):
    pieces: Iterable[str]  # the text in pieces, so that a large file is never in memory whole


@dataclass(frozen=True)
class Completion(_Row):
    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat(_Row):
    messages: list[Message]
    first_scored: int = 0  # a message's index; answers before it count as prompt, and are not scored
    variables: dict[str, Any] = field(default_factory=dict)  # passed to the chat template, such as `tools`
    called: tuple[str, ...] = ()  # in a question that is cut from a row: the functions that the whole row calls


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
    check_size(row)
    named = plain_keys(row)
    if missing := [name for name in columns.values() if plain_name(name) not in named]:
        raise BlockzooError(f"--columns names {missing[0]!r}, and the row has only {some(list(row))}. Correct it.")
    fields = {key: value for key, value in named.items() if key not in map(plain_name, columns.values())}
    fields |= {ours: named[plain_name(theirs)] for ours, theirs in columns.items()}
    chosen = [key for key in _FORMATS if key in columns]
    if not chosen:  # once --columns has chosen, the other columns do not matter
        _refuse_other_kinds(fields)

    formats = chosen or [key for key in _FORMATS if key in fields]
    formats = [key for key in formats if not is_blank(fields[key])] or formats[:1]
    # Prefer the formats whose answer is present too. A lone 'prompt' beside a whole chat is only metadata.
    complete = [key for key in formats if _ANSWER_KEYS.get(key, key) in fields]
    if not complete and (not formats or (needs_answer and len(fields) > 1)):
        raise BlockzooError(f"The row has the keys {some(list(row)) or 'none'}. {FORMATS_HINT}")
    if complete == ["text"] and any(str(fields[key]).strip() not in str(fields["text"]) for key in formats):
        # The text does not contain the prompt, so it may be the answer to it. That is refused below as ambiguous.
        complete = formats[::-1]
    key, *others = complete or formats
    left = dict(fields)
    record = _parse(key, left)
    if isinstance(record, Completion) and not is_blank(left.get("system")) and (not chosen or "system" in columns):
        raise BlockzooError("A prompt that is a string gets no template, so 'system' would be lost. Use 'messages'.")
    # Data sets often add a 'text' that is the same row, rendered. Such a text contains the last answer, and is unread.
    if others and not (others == ["text"] and _last_text(record) in text_of(fields["text"], "text")):
        raise BlockzooError(f"The row has both {key!r} and {others[0]!r}. Choose one, as in --columns {key}={key}.")
    unread = (name for name, value in left.items() if not is_blank(value))
    return replace(record, unread=tuple(unread))


def _refuse_other_kinds(fields: dict[str, Any]) -> None:
    refuse_unsupported(key for key, value in fields.items() if not is_blank(value))
    if isinstance(fields.get("label"), bool) and "completion" in fields:
        raise BlockzooError(
            "A true or false 'label' marks preference data, which is not supported. Keep the good rows."
        )


def _parse(key: str, fields: dict[str, Any]) -> Record:
    """Parses a row in the format that `key` identifies. What it reads, it takes out of `fields`."""

    def text(name: str) -> str:
        return "" if (value := fields.pop(name, None)) is None else text_of(value, name)

    if key == "text":
        return Document([text("text")])
    main = fields.pop(key)
    prompt_length = 0
    if key == "prompt":
        completion = fields.get("completion")
        is_text = not is_blank(completion) and not _is_conversation(completion)
        # A prompt may be text that happens to look like messages. The completion tells, since the two are of one kind.
        if not _is_conversation(main) or (isinstance(main, str) and is_text):
            return Completion(text_of(main, key), text("completion"))
        answer = [{"role": "assistant", "content": completion}] if is_text else completion
        messages = read_messages(main)
        prompt_length = len(messages)
        messages += [] if is_blank(fields.pop("completion", None)) else read_messages(answer)
    elif key == "instruction":
        question = "\n\n".join(part for part in (text_of(main, key), text("input")) if part.strip())
        turns = [*_history(fields), question, *filter(None, [text("output")])]
        messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    else:
        messages = [] if is_blank(main) else read_messages(main)

    # A system message of the chat's own wins. The key is then left unread, unless it only repeats that message.
    if messages and messages[0]["role"] != "system" and (system := text("system")):
        messages.insert(0, {"role": "system", "content": system})
        prompt_length += bool(prompt_length)
    elif messages and messages[0]["content"] == str(fields.get("system")):
        del fields["system"]
    return Chat(messages, prompt_length, _template_variables(fields))


def _history(fields: dict[str, Any]) -> list[str]:
    """Alpaca's 'history' as a flat list: question, answer, question, answer and so on."""
    pairs = parse_cell(fields.pop("history", None)) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise BlockzooError("'history' must be a list of [question, answer] pairs.")
    return [text_of(turn, "history") for pair in pairs for turn in pair]


def _template_variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = parse_cell(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "add_generation_prompt"}:
        raise BlockzooError("'chat_template_kwargs' must be an object of the template's own variables.")
    variables = dict(variables)
    if tools := _tools(fields):
        if not is_absent(variables.get("tools")) and parse_cell(variables["tools"]) != tools:
            raise BlockzooError("The row's tools differ from those in 'chat_template_kwargs'. Keep one list.")
        variables["tools"] = tools
    with suppress(BlockzooError):  # a column of this name may hold anything, and is then left unread
        if documents := objects_in(fields.get("documents"), "documents", ""):
            variables["documents"] = documents
            del fields["documents"]
    return variables


def _tools(fields: dict[str, Any]) -> list[Mapping]:
    if not is_absent(tools := fields.pop("tools", None)):
        return read_tools(tools, "tools")
    functions = parse_cell(fields.get("functions"))
    items = functions if isinstance(functions, list | tuple) else [functions]
    if is_absent(functions):
        fields.pop("functions", None)
    elif any(isinstance(item, Mapping) or opens_object(item) for item in items):
        return list(map(as_function, read_tools(fields.pop("functions"), "functions")))
    return []  # a column named 'functions' may hold anything, and is then left unread


def _is_conversation(value: Any) -> bool:
    value = parse_cell(value, checks_keys=False)  # it may be plain text
    return isinstance(value, list) and any(
        isinstance(item, Mapping) and ("role" in (keys := plain_keys(item).keys()) or keys >= {"from", "value"})
        for item in value
    )


def _last_text(record: Record) -> str:
    """The last message or the completion. Without either, a NUL character, which ordinary text does not contain."""
    if isinstance(record, Chat) and record.messages:
        return (record.messages[-1]["content"] or "").strip()
    return record.completion.strip() if isinstance(record, Completion) else "\0"
