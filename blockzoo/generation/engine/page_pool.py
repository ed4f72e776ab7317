"""Which pages of the KV cache are free, which rows use, and which stay for their prefix. This holds no array."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np


def page_hash(earlier: Sequence[bytes], tokens: np.ndarray) -> bytes:
    """The hash of a page: its tokens, chained to the hash of the page before."""
    return hashlib.sha256((earlier[-1] if earlier else b"") + tokens.tobytes()).digest()


class PagePool:
    """A full page is published under its hash, so that other requests with that prefix can share it.

    Once no row uses it, it stays in the prefix cache until that is full or the page is needed. Layers whose state
    belongs to a row, such as rings, can resume only at a page that has a *snapshot* of that state.
    """

    def __init__(self, size: int, max_cached: int, max_snapshots: int) -> None:
        self.size = size
        self.max_cached = max_cached
        self.max_snapshots = max_snapshots
        self.snapshots: OrderedDict[bytes, Any] = OrderedDict()  # by hash, the longest unused first
        self._free = list(reversed(range(size)))  # a stack, so that few pages ever take memory
        self._users = Counter[int]()
        self._cached: OrderedDict[int, None] = OrderedDict()  # published and unused, the longest unused first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def grow(self, size: int, max_snapshots: int) -> None:
        self.max_snapshots = max_snapshots
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def known(self, hashes: Sequence[bytes]) -> list[int]:
        """The published pages for as many of the leading hashes as have one."""
        return [self._by_hash[name] for name in takewhile(self._by_hash.__contains__, hashes)]

    def can_give(self, shared: Sequence[int], new: int) -> bool:
        return new + sum(page in self._cached for page in shared) <= self.available

    def take(self, shared: Sequence[int], new: int) -> list[int]:
        """The `shared` pages and then `new` others, each with one more user."""
        for page in shared:
            self._cached.pop(page, None)
        while len(self._free) < new:
            self._evict()
        pages = [*shared, *(self._free.pop() for _ in range(new))]
        self._users.update(pages)
        return pages

    def publish(self, page: int, name: bytes) -> None:
        if self.max_cached and name not in self._by_hash and page not in self._hashes:
            self._by_hash[name] = page
            self._hashes[page] = name

    def unpublish(self, page: int) -> None:
        if name := self._hashes.pop(page, None):
            del self._by_hash[name]
            self.snapshots.pop(name, None)

    def release(self, pages: Sequence[int]) -> None:
        """A page is of use only after those before it, so the last ones are the first to be evicted."""
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._hashes:
                self._cached[page] = None
            else:
                self._free.append(page)
        while len(self._cached) > self.max_cached:
            self._evict()

    def wants_snapshot(self, name: bytes) -> bool:
        return bool(self.max_snapshots) and name in self._by_hash and name not in self.snapshots

    def keep_snapshot(self, name: bytes, snapshot: Any) -> None:
        self.snapshots[name] = snapshot
        while len(self.snapshots) > self.max_snapshots:
            self.snapshots.popitem(last=False)

    def use_snapshot(self, name: bytes) -> Any:
        self.snapshots.move_to_end(name)
        return self.snapshots[name]

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        self.unpublish(page)
        self._free.append(page)
