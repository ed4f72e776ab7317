"""Answer a file of prompts."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path
from typing import Any

from blockzoo.data.formats import Chat, Columns, recognise
from blockzoo.data.prompts import answered_row, is_answered, question_of
from blockzoo.data.readers.text import Located
from blockzoo.errors import BlockzooError, located
from blockzoo.generation.api import Generation, Generator
from blockzoo.generation.request import Request


class PromptFile:
    """The data is read twice: once to find any bad row before the slow work, and once to answer it."""

    def __init__(self, generator: Generator, rows: Callable[[], Iterable[Located]], columns: Columns) -> None:
        self.generator, self._rows, self._columns = generator, rows, columns
        self.have_answers = False  # of their own, in the data
        self.count = sum(1 for _ in self._read())
        if not self.count:
            raise BlockzooError("The data holds no prompt. Give a file with at least one row.")

    def answers(self) -> Iterator[tuple[dict[str, Any], Generation]]:
        """For each row in order, the row with its new answer, and the details of that."""
        asked, again = tee(self._read())
        results = self.generator.answer(request for _, request in again)
        for (question, _), result in zip(asked, results, strict=True):
            yield answered_row(question, result.text), result

    def _read(self) -> Iterator[tuple[str | Chat, Request]]:
        for number, (place, row) in enumerate(self._rows()):
            with located(place):
                known = recognise(row, self._columns, needs_answer=False)
                question = question_of(known, raw=self.generator.raw)
                self.have_answers |= is_answered(known)
                request = self.generator.request(question, number)
            yield question, request


@contextmanager
def row_writer(path: Path) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Rows gather in a file beside `path`, which takes its name once all are there."""
    partial = path.with_name(path.name + ".partial")
    for taken in (path, partial):
        if taken.exists():
            raise BlockzooError(f"{taken} exists already. Remove it, or choose another --output.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("x", encoding="utf-8", buffering=1) as file:
            yield lambda row: file.writelines([json.dumps(row, ensure_ascii=False, default=str) + "\n"])
            os.fsync(file.fileno())
        partial.rename(path)
    finally:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()
