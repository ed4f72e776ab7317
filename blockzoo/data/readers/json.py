"""Rows from JSON, a value at a time: JSON Lines, one large array, or objects that span lines, under any name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from blockzoo.data.formats import MAX_ROW, TOO_DEEP, TOO_LARGE, has_format
from blockzoo.data.readers.text import Located, open_text
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

_CHUNK = 2**16
_GAP = re.compile(r"[\s\ufeff\x1a]*")  # joined files leave byte order marks between rows, and DOS an end mark


def read(path: Path, options: SourceOptions) -> Iterator[Located]:
    with open_text(path, options.encoding) as file:
        reader = _Reader(file, path)
        while start := reader.peek():
            if start == "[":
                yield from reader.array()
                continue
            place, value = reader.value()
            if (rows := _wrapped_rows(value, options)) is None:
                yield place, value
            else:
                yield from ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))


def _wrapped_rows(value: object, options: SourceOptions) -> list | None:
    """The rows of an object such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or has_format(value, options.column_names):
        return None
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 and has_format(lists[0][0], options.column_names) else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BlockzooError(f"the key {next(key for key in result if keys.count(key) > 1)!r} stands twice. Keep one.")
    return result


class _Reader:
    _decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end. Comment lines and code fences count as blank."""
        while True:
            self._move_to(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            character = self._text[self._at : self._at + 1]
            if character and character not in "`/#":
                return character
            if character and (line_end := self._text.find("\n", self._at)) >= 0:
                self._move_to(line_end)
            elif not self._read_more():
                return ""

    def array(self) -> Iterator[Located]:
        opened = self._line
        self._move_to(self._at + 1)
        while (character := self.peek()) != "]":
            if not character:
                raise BlockzooError(f"{self._place}: the array from line {opened} never closes. Is the file cut short?")
            if character == ",":
                self._move_to(self._at + 1)
            else:
                yield self.value()
        self._move_to(self._at + 1)

    def value(self) -> Located:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # It may only be the buffer that ends here. A whole line after the fault rules that out.
                if "\n" in self._text[error.pos :] or not self._read_more():
                    raise self._broken(error) from None
            except RecursionError:
                raise BlockzooError(f"{self._place}: {TOO_DEEP}") from None
            except ValueError as error:
                raise BlockzooError(f"{self._place}: {error}") from None
        place = self._place
        self._move_to(end)
        if self.peek() == ",":  # also between lines, as when an array has lost its brackets
            self._move_to(self._at + 1)
        return place, value

    def _broken(self, error: json.JSONDecodeError) -> BlockzooError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        where = "" if line == self._line else f" on line {line}"
        return BlockzooError(
            f"{self._place}: the row is not valid JSON ({error.msg.removesuffix(' at')}{where}). Mend it, or remove it."
        )

    def _move_to(self, index: int) -> None:
        self._line += self._text.count("\n", self._at, index)
        self._at = index

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_ROW:
            raise BlockzooError(f"{self._place}: {TOO_LARGE}")
        if more := self._file.read(min(max(held, _CHUNK), MAX_ROW + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
