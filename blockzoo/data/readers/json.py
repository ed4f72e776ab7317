"""Read rows from JSON Lines, one large array, or objects that span lines. The suffix need not say which it is."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from blockzoo.data.readers.skipped import Gap, Skipped
from blockzoo.data.readers.text import DOS_END_OF_FILE, Located, open_text
from blockzoo.data.rows.cells import plain_name
from blockzoo.data.rows.formats import Columns, has_format
from blockzoo.data.rows.limits import MAX_ROW, TOO_DEEP, TOO_LARGE, unique_keys
from blockzoo.errors import BlockzooError, located, some
from blockzoo.options.data import ROW_KEYS, SourceOptions

log = logging.getLogger(__name__)

_CHUNK = 2**16  # characters read at a time
_BLANKS = re.compile(rf"[\s\ufeff{DOS_END_OF_FILE}]*")  # concatenated files leave byte order marks between rows
_COMMENT_STARTS = "`/#"  # between rows, one of these starts a code fence or a comment, which ends with its line
_COMMENT = "{count} line{s} skipped as a comment or a code fence"
_BESIDE_ROWS = "{count} key{s} skipped for standing beside the array of rows"
_AS_RECORDS = 'Save one object for each row, as pandas does with to_json(orient="records", lines=True).'
_OBJECT_START = re.compile(r'(?:^|\[)[ \t]*+(?=\{\s*+")', re.MULTILINE)
_MAX_TRIES = 20  # objects in a text that are examined for being rows


def read(path: Path, options: SourceOptions) -> Iterator[Located]:
    columns = options.column_names
    with open_text(path, options.encoding) as file, Skipped(path) as skipped:
        parser = _StreamingParser(file, path, skipped)
        is_first = True
        while start := parser.peek():
            if start == "[":
                yield from map(_with_names, parser.array())
            else:
                line = parser.line
                place, value = parser.value()
                rows = None
                if isinstance(value, dict):
                    is_whole_file = is_first and not parser.peek()
                    with located(place):
                        rows = _unwrapped(value, columns, line, skipped)
                        if rows is None and is_whole_file:
                            rows = _table(value, columns, path)
                if rows is None:
                    yield place, value
                else:
                    yield from ((f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
            is_first = False


def find_row(text: str, columns: Columns) -> int | None:
    """The offset of the first row, or wrapper of rows, that starts a line or an array in the text."""
    for found in islice(_OBJECT_START.finditer(text), _MAX_TRIES):
        with suppress(ValueError, RecursionError):
            value = json.JSONDecoder().raw_decode(text, found.end())[0]
            if has_format(value, columns) or _keys_with_rows(value, columns):
                return found.end()
    return None


def _with_names(item: Located) -> Located:
    """Refuses a row that is a bare list of cells, as in pandas' orient "values"."""
    place, row = item
    if isinstance(row, list) and row and not isinstance(row[0], dict):
        raise BlockzooError(f"{place}: the row is a list, so its cells have no names. {_AS_RECORDS}")
    return item


def _unwrapped(value: dict[str, Any], columns: Columns, line: int, skipped: Skipped) -> list[Any] | None:
    """The rows inside an object such as {"version": 1, "data": [...]}, or None if `value` is no such wrapper."""
    if has_format(value, columns) or not (keys := _keys_with_rows(value, columns)):
        return None
    if len(keys) > 1:
        raise BlockzooError(f"the keys {some(keys)} each hold rows. Save each array in a file of its own.")
    for key in value:
        if key != keys[0]:
            skipped.add(_BESIDE_ROWS, line, key)
    return value[keys[0]]


def _table(value: dict[str, Any], columns: Columns, path: Path) -> list[Any] | None:
    """The rows of a file that is one object, or None if that object is itself a row."""
    if (rows := _table_rows(value, columns)) is not None:
        log.info("%s is one object, which is read as a table of %d rows.", path, len(rows))
    elif keys := _keys_with_rows(value, columns):
        log.warning(
            "%s is read as one row, so the rows under %s are skipped. To read those, keep only their array.",
            *(path, some(keys)),
        )
    return rows


def _table_rows(value: dict[str, Any], columns: Columns) -> list[Any] | None:
    """The rows of pandas' default orient, {"text": {"0": "a"}}. A table in any other form is refused.

    Only numbers are sure to be labels of rows: {"text": {"en": "a", "de": "b"}} may be one row.
    """
    is_known = has_format(value, columns)
    is_table = not is_known and value.keys() >= {"columns", "data"}  # the orient "split"
    if value and all(isinstance(column, dict) for column in value.values()):
        labels = next(iter(value.values())).keys()
        are_numbers = all(label.removeprefix("-").isdecimal() for label in labels)
        if labels and are_numbers and all(column.keys() == labels for column in value.values()):
            return [{name: column[label] for name, column in value.items()} for label in labels]
        is_message = not {"role", "from"}.isdisjoint(map(plain_name, labels))
        is_table = not is_message and (is_known or has_format(labels, columns))
    elif is_known and all(isinstance(column, list) for column in value.values()):
        # The lists of one row would hold messages or token ids.
        kinds = {type(cell) for column in value.values() for cell in column}
        is_table = dict not in kinds and not kinds.isdisjoint((str, list))
    if is_table:
        raise BlockzooError(
            f"the keys {some(list(value))} seem to hold a table, in a form that is not read. {_AS_RECORDS}"
        )
    return None


def _keys_with_rows(value: dict[str, Any], columns: Columns) -> list[str]:
    """The keys that hold an array of rows, such as "data" in {"version": 1, "data": [...]}."""
    own = {*ROW_KEYS, *map(plain_name, columns.values())} if has_format(value, columns) else set()
    return [
        key
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict)
        if plain_name(key) not in own and has_format(items[0], columns)
    ]


class _StreamingParser:
    """Parses one value at a time from a buffer, so that a large file is never in memory whole."""

    _decoder = json.JSONDecoder(object_pairs_hook=unique_keys)

    def __init__(self, file: IO[str], path: Path, skipped: Skipped) -> None:
        self._file = file
        self._path = path
        self._skipped = skipped
        self._buffer = ""
        self._index = 0
        self.line = 1
        self._gap = Gap(path)

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self.line}"

    def peek(self) -> str:
        """Skips blanks, comment lines and code fences, and returns the next character, or "" at the end of the file."""
        while True:
            self._skip_to(_BLANKS.match(self._buffer, self._index).end())  # type: ignore[union-attr]
            character = self._buffer[self._index : self._index + 1]
            if character and character not in _COMMENT_STARTS:
                return character
            if character and (line_end := self._buffer.find("\n", self._index)) >= 0:
                self._skip_comment(line_end)
            elif not self._read_more():
                if character:
                    self._skip_comment(len(self._buffer))
                return ""

    def array(self) -> Iterator[Located]:
        opened = self.line
        self._skip_mark()
        while (character := self.peek()) != "]":
            if not character:
                raise BlockzooError(f"{self._place}: the array from line {opened} never closes. Is the file cut short?")
            if character == ",":
                self._skip_mark()
            else:
                yield self.value()
        self._skip_mark()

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
        self._gap.close()
        if self.peek() == ",":  # allowed outside an array too, as when an array has lost its brackets
            self._skip_mark()
        return place, value

    def _skip_comment(self, end: int) -> None:
        self._skipped.add(_COMMENT, self.line, self._buffer[self._index : end])
        self._skip_to(end)

    def _skip_mark(self) -> None:
        """Skips a comma or a bracket, which counts as a line of the gap, since it takes as long to skip."""
        self._gap.widen(1, 1, self.line)
        self._index += 1

    def _skip_to(self, index: int) -> None:
        line = self.line
        characters = index - self._index
        self._move_to(index)
        self._gap.widen(self.line - line, characters, self.line)

    def _syntax_error(self, error: json.JSONDecodeError) -> BlockzooError:
        line = self.line + self._buffer.count("\n", self._index, error.pos)
        where = "" if line == self.line else f" on line {line}"
        return BlockzooError(
            f"{self._place}: the row is not valid JSON ({error.msg.removesuffix(' at')}{where}). Mend it, or remove it."
        )

    def _move_to(self, index: int) -> None:
        self.line += self._buffer.count("\n", self._index, index)
        self._index = index

    def _read_more(self) -> bool:
        """Drops the parsed text from the buffer and extends the rest. Returns False at the end of the file."""
        unparsed = len(self._buffer) - self._index
        if unparsed > MAX_ROW:
            hint = f" Is it a whole table? {_AS_RECORDS}" if self.line == 1 else ""
            raise BlockzooError(f"{self._place}: {TOO_LARGE}{hint}")
        if more := self._file.read(min(max(unparsed, _CHUNK), MAX_ROW + 1 - unparsed)):
            self._buffer = self._buffer[self._index :] + more
            self._index = 0
        return bool(more)
