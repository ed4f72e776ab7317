"""The pool's bookkeeping, against a record of what each page was last filled with."""

from hypothesis import given, settings
from hypothesis import strategies as st

from blockzoo.generation.engine.page_pool import PagePool

SIZE, MAX_CACHED = 8, 3


def names_of(text):
    """A page for each letter, named by the text up to it."""
    return [text[:end].encode() for end in range(1, len(text) + 1)]


def filled(pool, text):
    pages = pool.take([], len(text))
    for page, name in zip(pages, names_of(text), strict=True):
        pool.publish(page, name)
    return pages


@settings(max_examples=200)
@given(st.lists(st.text("ab", min_size=1, max_size=4) | st.integers(0, 3), max_size=30))
def test_no_page_is_lost_or_overwritten_while_a_row_uses_it(events):
    """A text is a request that arrives, and a number ends one of the running ones."""
    pool = PagePool(SIZE, MAX_CACHED, 0)
    running, content = [], {}
    for event in events:
        if isinstance(event, str):
            names = names_of(event)
            shared = pool.known(names)
            if pool.can_give(shared, len(names) - len(shared)):
                pages = pool.take(shared, len(names) - len(shared))
                for page, name in list(zip(pages, names, strict=True))[len(shared) :]:
                    content[page] = name
                    pool.publish(page, name)
                running.append((pages, names))
        elif running:
            pool.release(running.pop(event % len(running))[0])
        assert all([content[page] for page in pages] == names for pages, names in running)
        assert pool.available == SIZE - len({page for pages, _ in running for page in pages})
        assert pool.cached <= MAX_CACHED


def test_the_prefix_cache_drops_the_longest_unused_text_from_its_end():
    pool = PagePool(SIZE, MAX_CACHED, 0)
    for text in ("aaa", "bb"):
        pool.release(filled(pool, text))
    assert [len(pool.known(names_of(text))) for text in ("aaa", "bb")] == [1, 2]


def test_a_snapshot_goes_with_its_page():
    pool = PagePool(2, 2, 5)
    pool.release(filled(pool, "aa"))
    for name in names_of("aa"):
        pool.keep_snapshot(name, "state")
    pool.take([], 1)
    assert list(pool.snapshots) == [b"a"] and not pool.wants_snapshot(b"aa")
