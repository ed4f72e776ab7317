"""Read a value as chat templates write one: in JSON, as Python prints it, or with Gemma's bare keys and quote token."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

GEMMA_QUOTE = '<|"|>'
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"""[^\s:=,(){}\[\]'"<][^:=,(){}\[\]]*""")
# Some templates escape nothing. So a quote ends a string only if what follows could come after a value.
_STRING = re.compile(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*(?:[,:)\]}]|$))""", re.DOTALL)
_ESCAPE = re.compile(r'\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)|"', re.DOTALL)


class Cursor:
    """A place in a text. What reads from it moves it on, or raises ValueError."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self.at = at

    @property
    def is_at_end(self) -> bool:
        return not self.text[self.at :].strip()

    def take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str | re.Pattern[str]) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise ValueError(f"{pattern} is missing.")
        return found

    def json(self) -> Any:
        self.take(r"\s*")
        decoder = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
        value, self.at = decoder.raw_decode(self.text, self.at)
        return value

    def value(self) -> Any:
        self.take(r"\s*")
        if self.take(r"\["):
            items = self._separated(self.value, "]")
            self.expect(r"\s*\]")
            return items
        if self.take(r"\{"):
            pairs = self.pairs(":", "}")
            self.expect(r"\s*\}")
            return pairs
        if (text := self._string()) is not None:
            return text
        word = self.expect(_WORD)[0]
        return _CONSTANTS[word] if word in _CONSTANTS else Cursor(word).whole(Cursor.json)

    def pairs(self, assignment: str, closing: str) -> dict[str, Any]:
        """Keys with their values, up to the closing bracket."""

        def pair() -> tuple[str, Any]:
            self.take(r"\s*")
            key = self._string()
            key = self.expect(_BARE_KEY)[0].rstrip() if key is None else key
            self.expect(rf"\s*{assignment}")
            return key, self.value()

        return dict(self._separated(pair, closing))

    def whole(self, read: Callable[["Cursor"], Any]) -> Any:
        """What `read` gives, if it leaves nothing over."""
        value = read(self)
        self.expect(r"\s*\Z")
        return value

    def _separated(self, read: Callable[[], Any], closing: str) -> list[Any]:
        items = []
        while not self.take(rf"(?=\s*{re.escape(closing)})"):
            items.append(read())
            if not self.take(r"\s*,"):
                break
        return items

    def _string(self) -> str | None:
        if found := self.take(f"(?s){re.escape(GEMMA_QUOTE)}(.*?){re.escape(GEMMA_QUOTE)}"):
            return found[1]
        found = self.take(_STRING)
        return found and json.loads(f'"{_ESCAPE.sub(_as_json_escape, found[2])}"', strict=False)


def value_or_text(text: str) -> Any:
    with suppress(ValueError):
        return Cursor(text).whole(Cursor.value)
    return text


def _as_json_escape(escape: re.Match[str]) -> str:
    code = escape[1] or '"'
    if len(code) == 3:
        return rf"\u00{code[1:]}"
    if len(code) == 5 or code in '"\\/bfnrt':
        return f"\\{code}"
    return code if code == "'" else f"\\\\{code}"  # Python keeps the backslash of an unknown escape


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError("JSON has no such number.")
    return value
