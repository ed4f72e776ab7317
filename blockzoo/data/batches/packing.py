"""Sequence packing: put several examples into each row of a batch, so that few slots are padding."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

_LOOKAHEAD = 64  # how many waiting items a row can be filled from


def pack(items: Iterable[T], size_of: Callable[[T], int], row_length: int) -> Iterator[list[T]]:
    """Yields the items of each row. No item may be larger than `row_length`.

    A row starts with the item that has waited longest, and is filled up with the best fit among the next ones.
    Sorting by length would pack as tightly, but a step's batch would no longer be a fair sample of the data.
    """
    sized = ((item, size_of(item)) for item in items)
    waiting = list(islice(sized, _LOOKAHEAD))
    while waiting:
        row: list[T] = []
        room = row_length
        chosen = [0]
        while chosen:
            row += [waiting[index][0] for index in chosen]
            room -= sum(waiting[index][1] for index in chosen)
            waiting = [entry for index, entry in enumerate(waiting) if index not in chosen]
            waiting += islice(sized, len(chosen))
            chosen = _best_fit([size for _, size in waiting], max(room, 0))
        yield row


def _best_fit(sizes: list[int], room: int) -> list[int]:
    """Subset sum: the indices of the sizes that fill as much of `room` as possible. Ties go to the earliest."""
    if not room:
        return []
    sums = [1]  # bit s of sums[n] says whether some of the last n sizes add up to s
    for size in reversed(sizes):
        sums.append((sums[-1] | sums[-1] << size) & (2 << room) - 1)
    left = sums.pop().bit_length() - 1
    chosen = []
    for index, size in enumerate(sizes):
        later = sums.pop()
        if size <= left and later >> left - size & 1:
            chosen.append(index)
            left -= size
    return chosen
