"""Read rows from JSON Lines, one large array, or objects that span lines. The suffix need not say which it is."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from blockzoo.data.formats import MAX_ROW, TOO_DEEP, TOO_LARGE
from blockzoo.data.readers import guesses
from blockzoo.data.readers.text import Located, open_text
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions

_CHUNK = 2**16  # characters read at a time


def read(path: Path, options: SourceOptions) -> Iterator[Located]:
    with open_text(path, options.encoding) as file:
        parser = _StreamingParser(file, path)
        while start := parser.peek():
            if start == "[":
                yield from parser.array()
                continue
            place, value = parser.value()
            if (rows := guesses.wrapped_rows(value, options.column_names)) is None:
                yield place, value
            else:
                yield from ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BlockzooError(f"the key {next(key for key in result if keys.count(key) > 1)!r} stands twice. Keep one.")
    return result


class _StreamingParser:
    """Parses one value at a time from a buffer, so that a large file is never in memory whole."""

    _decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._index, self._line = "", 0, 1

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """Skips blanks, comment lines and code fences, and returns the next character, or "" at the end of the file."""
        while True:
            self._move_to(guesses.JSON_BLANKS.match(self._buffer, self._index).end())  # type: ignore[union-attr]
            character = self._buffer[self._index : self._index + 1]
            if character and character not in guesses.JSON_COMMENT_STARTS:
                return character
            if character and (line_end := self._buffer.find("\n", self._index)) >= 0:
                self._move_to(line_end)
            elif not self._read_more():
                return ""

    def array(self) -> Iterator[Located]:
        opened = self._line
        self._move_to(self._index + 1)
        while (character := self.peek()) != "]":
            if not character:
                raise BlockzooError(f"{self._place}: the array from line {opened} never closes. Is the file cut short?")
            if character == ",":
                self._move_to(self._index + 1)
            else:
                yield self.value()
        self._move_to(self._index + 1)

    def value(self) -> Located:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._index)
                break
            except json.JSONDecodeError as error:
                # The value may just be cut off by the buffer's end, unless a line break follows the error.
                if "\n" in self._buffer[error.pos :] or not self._read_more():
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise BlockzooError(f"{self._place}: {TOO_DEEP}") from None
            except ValueError as error:
                raise BlockzooError(f"{self._place}: {error}") from None
        place = self._place
        self._move_to(end)
        if self.peek() == ",":  # allowed outside an array too, as when an array has lost its brackets
            self._move_to(self._index + 1)
        return place, value

    def _syntax_error(self, error: json.JSONDecodeError) -> BlockzooError:
        line = self._line + self._buffer.count("\n", self._index, error.pos)
        where = "" if line == self._line else f" on line {line}"
        return BlockzooError(
            f"{self._place}: the row is not valid JSON ({error.msg.removesuffix(' at')}{where}). Mend it, or remove it."
        )

    def _move_to(self, index: int) -> None:
        self._line += self._buffer.count("\n", self._index, index)
        self._index = index

    def _read_more(self) -> bool:
        """Drops the parsed text from the buffer and extends the rest. Returns False at the end of the file."""
        unparsed = len(self._buffer) - self._index
        if unparsed > MAX_ROW:
            raise BlockzooError(f"{self._place}: {TOO_LARGE}")
        if more := self._file.read(min(max(unparsed, _CHUNK), MAX_ROW + 1 - unparsed)):
            self._buffer, self._index = self._buffer[self._index :] + more, 0
        return bool(more)
