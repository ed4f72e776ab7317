"""Runs of layers that are alike and share one `scan`, so that a deep model compiles as quickly as a shallow one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

_MIN_TURNS = 3  # with fewer, a loop saves no compiling


class ScanGroup(NamedTuple):
    """From layer `first` on, a pattern of `period` layers comes `turns` times.

    The layers of its first turn stand for all: each of their variables has one more axis, of the turns.
    """

    first: int
    period: int
    turns: int

    @classmethod
    def find(cls, kinds: Sequence[Any]) -> "ScanGroup | None":
        """The group that leaves the fewest layers to compile. Layers are alike if their `kinds` are equal."""
        numbers = [kinds.index(kind) for kind in kinds]
        found = []
        for period in range(1, len(kinds) // _MIN_TURNS + 1):
            for first in range(len(kinds) - period):
                end = next((i for i in range(first + period, len(kinds)) if numbers[i] != numbers[i - period]), None)
                found.append(cls(first, period, ((end or len(kinds)) - first) // period))
        long_enough = (repeat for repeat in found if repeat.turns >= _MIN_TURNS)
        return max(long_enough, key=lambda repeat: repeat.period * (repeat.turns - 1), default=None)

    @property
    def leaders(self) -> range:
        return range(self.first, self.first + self.period)

    @property
    def followers(self) -> range:
        return range(self.first + self.period, self.first + self.period * self.turns)

    def members(self, leader: int) -> range:
        return range(leader, self.followers.stop, self.period)
