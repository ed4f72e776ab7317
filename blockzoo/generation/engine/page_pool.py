"""Keys and values of text that was read before, in pages. A page's key is a hash of all tokens up to its end."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import jax
import numpy as np

from blockzoo.layers.cache import States

Page = tuple[States, ...]  # by layer


def next_key(keys: Sequence[bytes], tokens: np.ndarray) -> bytes:
    """That of the page of these tokens, which follows the pages with these `keys`."""
    return hashlib.sha256((keys[-1] if keys else b"") + tokens.tobytes()).digest()


class Pages:
    """Past its budget, it drops those that were used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._page_bytes = max_bytes, 0
        self._pages: OrderedDict[bytes, Page] = OrderedDict()

    @property
    def size(self) -> int:
        return len(self._pages) * self._page_bytes

    def get(self, key: bytes) -> Page | None:
        return self._pages.get(key)

    def keep(self, keys: Sequence[bytes], last: Page) -> None:
        """Mark a text's pages as used, and add the last. Each needs those before, so they stay longer."""
        self._page_bytes = self._page_bytes or sum(state.nbytes for state in jax.tree.leaves(last))
        self._pages[keys[-1]] = last
        for key in filter(self._pages.__contains__, reversed(keys)):
            self._pages.move_to_end(key)
        while self.size > self.max_bytes:
            self._pages.popitem(last=False)
