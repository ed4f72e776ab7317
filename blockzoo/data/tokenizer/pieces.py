"""Cut long text into pieces, since a tokenizer takes some hundred bytes of memory for each character."""

import re
from collections.abc import Iterable, Iterator

PIECE = 2**16  # characters

# Tokenizers start a new token at these places, so text that is cut there gives the same tokens. In order of preference:
_BREAKS = (
    re.compile(r"(?s).*[^\W\d_](?= [^\W\d_])"),  # before a space between two letters
    re.compile(r"(?s).*[^\W\d_](?=[\n。，])"),  # after a letter that ends a line, or a Chinese or Japanese clause  # noqa: RUF001
    re.compile(r"(?s).*\S(?= \S)"),
    re.compile(r"(?s).*\n(?=\S)"),
)


def pieces_of(texts: Iterable[str]) -> Iterator[str]:
    """Yields the joined texts in pieces of at most twice `PIECE` characters. Only the last may be empty."""
    pending = ""
    for text in texts:
        for start in range(0, len(text), PIECE):
            if len(pending) >= PIECE:
                breaks = (pattern.match(pending, len(pending) - PIECE) for pattern in _BREAKS)
                cut = next((found.end() for found in breaks if found), len(pending))
                yield pending[:cut]
                pending = pending[cut:]
            pending += text[start : start + PIECE]
    yield pending
