"""The sizes that the engine's programs are compiled for, and how a memory budget decides the pool's."""

import math
from dataclasses import dataclass

import jax

from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.policy import Policy
from blockzoo.layers.cache.kinds import CacheSize, Shapes
from blockzoo.layers.cache.kv_cache import CacheLayout
from blockzoo.models.language_model import LanguageModel

MAX_NEW_TOKENS = 64  # a call takes no further step once a row has more, which bounds what goes back to the host


@dataclass(frozen=True, kw_only=True)
class Sizes:
    layout: CacheLayout
    batch_sizes: tuple[int, ...]  # rising, up to the count of rows
    room: int  # how far past a row's start one step of any decoder may write
    chunk: int  # the width of a prefill pass
    chunks_a_pass: int
    page_bytes: int  # in all pooled layers
    row_bytes: int  # of the state that each row owns
    max_cached_pages: int
    max_snapshots: int

    @property
    def rows(self) -> int:
        return self.layout.size.rows

    @property
    def capacity(self) -> int:
        return self.layout.size.capacity

    @property
    def page_size(self) -> int:
        return self.layout.size.page_size

    @property
    def pages(self) -> int:
        return self.layout.size.pages

    @property
    def margin(self) -> int:
        """The entries past a row's tokens that a pass may write."""
        return max(self.room, self.chunk)

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt with its answer."""
        return self.capacity - self.margin

    @property
    def has_row_state(self) -> bool:
        return self.row_bytes > 0

    @property
    def total_bytes(self) -> int:
        return self.pages * self.page_bytes + (self.rows + self.max_snapshots) * self.row_bytes

    def extends(self, old: "Sizes") -> bool:
        """Whether the `old` cache's pages and snapshots are of use in this one."""
        same_layers = self.layout.kinds == old.layout.kinds and self.row_bytes == old.row_bytes
        return same_layers and self.pages >= old.pages

    def batch_size_for(self, jobs: int) -> int:
        return next(size for size in self.batch_sizes if size >= jobs)


def choose_sizes(
    model: LanguageModel,
    like: tuple[Shapes, ...],
    policy: Policy,
    batch_sizes: tuple[int, ...],
    length: int,
    *,
    multiple: int,
    budget: int,
    prefix_budget: int,
) -> Sizes:
    """Sizes for answers of up to `length` tokens with their prompts. The two budgets are in bytes.

    `like` is the model's `cached_states`. The capacity is rounded up to `multiple`, so that fewer sizes are compiled.
    """
    rows = batch_sizes[-1]
    page_size = model.page_size
    room = max(decoder.room(model.grid) for size in batch_sizes for decoder in policy.candidates(size))
    chunk = _round_up(model.backend.prefill_chunk, model.grid.block_size)
    chunks_a_pass = max(model.backend.prefill_slots // chunk, 1)
    needed = length + max(room, chunk)
    capacity = _round_up(_round_up(needed, max(multiple, 1 << max(needed.bit_length() - 4, 0))), page_size)
    # A snapshot of a ring is taken up to a page and a pass after the position from which it resumes.
    overhang = page_size + max(chunk * chunks_a_pass, 3 * room)
    tail = max(page_size + room, chunk if chunk % page_size == 0 else page_size + chunk)

    unit = CacheLayout.fit(model.model.cache_kinds, CacheSize(1, capacity, 1, page_size, overhang, tail))
    layer_bytes = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)) for shapes in unit.shapes(like)]
    row_bytes = sum(layer_bytes[index] for index in unit.row_layers)
    page_bytes = sum(layer_bytes) - row_bytes

    row_pages = capacity // page_size
    if budget < (least := rows * row_bytes + row_pages * page_bytes):
        raise BlockzooError(
            f"An answer of {length:,} tokens with its prompt needs {math.ceil(least / 1e6):,} MB of KV cache, and the "
            f"budget is {budget // 10**6:,} MB. Allow fewer tokens, lower --batch-size, or raise the budget, which is "
            "--kv-cache or else half of the free memory."
        )
    snapshots = 0
    cached_pages = prefix_budget // max(page_bytes, 1)
    if row_bytes and prefix_budget:  # no prefix can be reused without a snapshot, so a large one still gets room
        snapshots = min(max(prefix_budget // 2 // row_bytes, 1), (budget - least) // 2 // row_bytes)
        cached_pages = cached_pages // 2 if snapshots else 0
    wanted = rows * row_pages + min(cached_pages, rows * row_pages)
    pages = min(wanted, (budget - (rows + snapshots) * row_bytes) // page_bytes) if page_bytes else wanted
    return Sizes(
        layout=CacheLayout(unit.kinds, unit.size._replace(rows=rows, pages=pages)),
        batch_sizes=batch_sizes,
        room=room,
        chunk=chunk,
        chunks_a_pass=chunks_a_pass,
        page_bytes=page_bytes,
        row_bytes=row_bytes,
        max_cached_pages=cached_pages,
        max_snapshots=snapshots,
    )


def _round_up(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
