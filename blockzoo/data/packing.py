"""Pack examples into rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_LOOKAHEAD = 64


def pack(items: Iterable[T], size_of: Callable[[T], int], row_length: int) -> Iterator[list[T]]:
    """A row starts with the oldest waiting item, and takes the next ones that fit. Each must fit a row alone.

    Sorting by length would pack a little tighter, but steps would no longer be fair samples of the data.
    """
    sized = ((item, size_of(item)) for item in items)
    waiting = list(islice(sized, _LOOKAHEAD))
    while waiting:
        row: list[T] = []
        passed_over, room = [], row_length
        for item, size in waiting:  # grows as items are taken
            if size <= room or not row:
                row.append(item)
                room -= size
                waiting.extend(islice(sized, 1))
            else:
                passed_over.append((item, size))
        waiting = passed_over
        yield row
