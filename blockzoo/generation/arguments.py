"""Check what Python callers pass as prompts. Much can be iterated that is no list of them: a dict yields its keys."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from blockzoo.data.prompts import Prompt
from blockzoo.errors import BlockzooError

_PROMPT = "a string, a list of messages or a list of token ids"
_MESSAGE_KEYS = ({"role", "content"}, {"from", "value"})  # OpenAI's and ShareGPT's


def list_prompts(prompts: Any) -> list[Prompt]:
    """The prompts of `generate`: one string, or any iterable that holds prompts in an order."""
    if isinstance(prompts, str):
        return [prompts]
    if hasattr(type(prompts), "to_pylist") and not _is_table(prompts):  # an Arrow column yields scalars of its own
        prompts = prompts.to_pylist()
    is_keyed = isinstance(prompts, Mapping) or _is_message_row(prompts)
    is_misread = is_keyed or isinstance(prompts, set | frozenset | bytes | bytearray) or _is_table(prompts)
    if is_misread or not np.iterable(prompts):
        fix = 'One conversation is [[{"role": "user", "content": "..."}]].' if is_keyed else ""
        raise BlockzooError(
            f"generate takes a string or a list of prompts, not {_kind_of(prompts)}. {fix or _fix_for(prompts)}"
        )
    listed = list(prompts)
    for number, prompt in enumerate(listed):
        if not _is_prompt(prompt):
            raise BlockzooError(
                f"prompts[{number}] is {_kind_of(prompt)}, and each prompt must be {_PROMPT}. "
                "Put a single conversation, or a single prompt's ids, in a list of its own."
            )
    return listed


def check_one_prompt(prompt: Any) -> None:
    """Refuse what is not the one prompt that `stream` takes."""
    if _is_prompt(prompt):
        return
    if isinstance(prompt, Mapping):
        fix = 'A conversation is [{"role": "user", "content": "..."}].'
    elif isinstance(prompt, bytes | bytearray | PathLike) or not np.iterable(prompt):
        fix = _fix_for(prompt)
    else:
        fix = f"Pass {_PROMPT}. For several prompts, call generate."
    raise BlockzooError(f"stream takes one prompt, not {_kind_of(prompt)}. {fix}")


def _is_prompt(value: object) -> bool:
    if not isinstance(value, list | tuple | np.ndarray) or not np.iterable(value):
        return isinstance(value, str)
    return all(isinstance(item, Mapping) for item in value) or all(isinstance(item, int | np.integer) for item in value)


def _is_table(value: object) -> bool:
    """A data frame, an Arrow table or a data set. The class is asked, since a Series has its labels as attributes."""
    return hasattr(type(value), "columns") or hasattr(type(value), "column_names")


def _is_message_row(value: Any) -> bool:
    """One row of a data frame of messages is a Series, which yields the role and the content as two strings."""
    return (
        hasattr(type(value), "keys")
        and not _is_table(value)
        and any(keys <= set(value.keys()) for keys in _MESSAGE_KEYS)
    )


def _kind_of(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {' and '.join(sorted({type(item).__name__ for item in value}))}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _fix_for(value: object) -> str:
    if _is_table(value):
        return 'Pass one of its columns, as in table["prompt"].'
    if isinstance(value, set | frozenset):
        return "Pass a list, so that the answers have an order."
    if isinstance(value, bytes | bytearray):
        return "Decode it to a string."
    if isinstance(value, PathLike):
        return "Pass the file's text, or answer its rows with `blockzoo generate --data`."
    return f"A prompt is {_PROMPT}."
