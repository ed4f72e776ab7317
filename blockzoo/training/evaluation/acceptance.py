"""Where drafts are accepted: which tokens of an answer were drafts, counted by kind of text and by depth."""

import codecs
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.parsing.kinds import TEXT_KINDS, TextKind, kinds_of
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation

_FIRST_DEPTHS = 128  # the width of the first range of depths. Each later range ends at twice its start.


class Token(NamedTuple):
    text: str  # empty for a stop token. A character that spans tokens goes to the last of them.
    kind: TextKind
    depth: int  # the tokens before it, with the prompt's
    is_drafted: bool


def tokens_of(answer: Generation, request: Request, tokenizer: Tokenizer) -> list[Token]:
    """The tokens of a traced answer. Of those that a pass commits, from a chain or a tree, all but one were drafts."""
    assert answer.trace
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    texts = ["" if token in tokenizer.stop_ids else decode(tokenizer.token_bytes(token)) for token in answer.token_ids]
    texts[-1] += decode(b"", final=True)
    texts[0] = texts[0].removeprefix(request.lead)
    kinds = kinds_of("".join(texts), request.expected) or ["content"]
    starts = accumulate(map(len, texts[:-1]), initial=0)
    drafted = [own == following for own, following in pairwise([*answer.trace.passes, None])]
    return [
        Token(text, kinds[min(start, len(kinds) - 1)], len(request.prompt) + index, is_drafted)
        for index, (text, start, is_drafted) in enumerate(zip(texts, starts, drafted, strict=True))
    ]


@dataclass
class Count:
    tokens: int = 0
    drafted: int = 0

    @property
    def share(self) -> float | None:
        return self.drafted / self.tokens if self.tokens else None


class DraftCounts:
    """How many tokens there were of each kind and at each depth, and how many of them were accepted drafts."""

    def __init__(self) -> None:
        self.by_kind: dict[str, Count] = {kind: Count() for kind in TEXT_KINDS}
        self._by_range = defaultdict[int, Count](Count)

    def add(self, tokens: list[Token]) -> None:
        for token in tokens:
            for count in (self.by_kind[token.kind], self._by_range[(token.depth // _FIRST_DEPTHS).bit_length()]):
                count.tokens += 1
                count.drafted += token.is_drafted

    @property
    def by_depth(self) -> dict[str, Count]:
        """For "0-127", "128-255", "256-511" and so on, up to the deepest token."""
        ends = [_FIRST_DEPTHS << index for index in range(max(self._by_range, default=-1) + 1)]
        ranges = enumerate(pairwise([0, *ends]))
        return {f"{start}-{end - 1}": self._by_range[index] for index, (start, end) in ranges}
