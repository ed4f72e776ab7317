"""What a kind of KV cache must do. Each layer declares its kind, through its config's `cache_of`."""

from typing import ClassVar, NamedTuple, Protocol

import jax
from jax import Array

from blockzoo.layers.cache.base import LayerCache, States

Shapes = tuple[jax.ShapeDtypeStruct, ...]


class CacheSize(NamedTuple):
    rows: int
    capacity: int  # the entries of a row, in whole pages
    pages: int  # in the pool
    page_size: int
    overhang: int  # the most entries that are ever written from a pass's start on, by it or by an earlier pass
    tail: int = 0  # the most that one row of a pass writes up to, from the start of its first page; 0 if not known
    has_chunks: bool = False  # a row of this pass may go on where an earlier row of it ends, as a prompt's chunks do


class Addresses(NamedTuple):
    """Where the rows of a pass have their entries. A page or a row past the last one takes no writes."""

    table: Array  # [b, capacity / page size]: each row's pages in the pool
    rows: Array  # [b]: each row's place in the buffers that rows own
    length: Array  # [b]: the committed entries; entry i holds the clean token at position i


class KVLayer(LayerCache, Protocol):
    def compacted(self, order: Array) -> States:
        """The buffers, with the last pass's slots `order` [b, n] moved to its first n entries."""


class CacheKind(Protocol):
    """A frozen dataclass, since it is a static argument of the compiled programs."""

    # Otherwise each row owns an equal part of the buffers' first axis, and a prefix is reused through a copy of that.
    is_pooled: ClassVar[bool]

    def fitted(self, size: CacheSize) -> "CacheKind":
        """The kind that serves the layer best in a cache of this size."""

    def shapes(self, like: Shapes, size: CacheSize) -> Shapes:
        """The buffers for a layer whose states have the heads, sizes and types of `like`."""

    def layer(self, buffers: States, addresses: Addresses, size: CacheSize) -> KVLayer: ...
