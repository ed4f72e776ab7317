"""Output that fits a grammar. llguidance says which tokens may come next, and which must."""

import copy
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.sampling.lark import Lark

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_MASKS = 8  # for one row in one step
_MAX_LEXER_STATES = 50_000  # a fifth of llguidance's default, at which one pattern may take most of a gigabyte


class SchemaError(BlockzooError):
    """The request is at fault, even if that shows only in the middle of its answer."""


class Grammar:
    def __init__(self, source: str, tokenizer: Tokenizer, vocab_size: int) -> None:
        """`source` is what a `Lark` has written."""
        import llguidance  # only those who use it pay for the import

        vocabulary = _vocabulary(tokenizer, vocab_size)
        limits = llguidance.LLParserLimits(max_lexer_states=_MAX_LEXER_STATES, verbose_errors=False)
        matcher = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
        self._start = Constraint(matcher, tokenizer.stop_ids)
        # Some faults show only in the first masks, or after the first token of a long forced run.
        if tokens := self._start.look_ahead([], MAX_MASKS - 1)[0]:
            probe = self.start()
            probe.take(tokens[0])
            probe.look_ahead([], 0)

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any], tokenizer: Tokenizer, vocab_size: int) -> "Grammar":
        lark = Lark(tokenizer)
        return cls(lark.source(lark.json(schema)), tokenizer, vocab_size)

    def start(self) -> "Constraint":
        return self._start.copy()


class Constraint:
    """Where one answer stands in its grammar.

    llguidance spells out a whole run of forced tokens whenever it is asked for one, or for a mask inside one. That
    takes as long as the run, so a long run is asked for once and kept.
    """

    def __init__(self, matcher: "LLMatcher", stop_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._words = len(matcher.compute_bitmask()) // 4  # in a mask
        self._forced: deque[int] | None = None  # the tokens that must come next, if they are known

    def copy(self) -> "Constraint":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        other._forced = copy.copy(self._forced)
        return other

    @property
    def forced(self) -> deque[int]:
        if self._forced is None:
            self._forced = deque(self._matcher.compute_ff_tokens())
        return self._forced

    def take(self, token_id: int) -> bool:
        """Move past the token, if it may come next."""
        if token_id in self._stop_ids:
            return self._matcher.is_accepting()
        if self._matcher.try_consume_tokens([token_id]) != 1:
            return False
        if self._forced and len(self._forced) > MAX_MASKS and self._forced[0] == token_id:
            self._forced.popleft()
        else:
            self._forced = None
        return True

    def look_ahead(self, drafts: Sequence[int], limit: int) -> tuple[list[int], np.ndarray]:
        """Up to `limit` tokens that may come next, and the masks before each and after the last.

        A token is the one that the grammar forces, or else the next of the `drafts`, while the text follows those.
        """
        tokens: list[int] = []
        masks = []
        forced = self.forced
        while len(forced) < MAX_MASKS:
            masks.append(np.frombuffer(self._matcher.compute_bitmask(), np.uint32))
            drafted = drafts[len(tokens) :] if tokens == list(drafts[: len(tokens)]) else []
            token = next(iter([*forced, *drafted]), None)
            if len(tokens) == limit or token is None or token in self._stop_ids or not _allows(masks[-1], token):
                break
            self._matcher.consume_token(token)
            tokens.append(token)
            forced = deque(self._matcher.compute_ff_tokens())
        if self._matcher.is_error():
            raise _unusable(self._matcher.get_error())
        if tokens:
            self._matcher.rollback(len(tokens))
        run = list(islice(forced, limit + 1 - len(tokens))) if len(forced) >= MAX_MASKS else []
        return tokens + run[:-1], np.stack([*masks, *map(self._only, run)])

    def _only(self, token_id: int) -> np.ndarray:
        mask = np.zeros(self._words, np.uint32)
        mask[token_id // 32] = 1 << token_id % 32
        return mask


def _allows(mask: np.ndarray, token_id: int) -> bool:
    return bool(int(mask[token_id // 32]) >> token_id % 32 & 1)


@lru_cache(1)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> "LLTokenizer":
    import llguidance

    stop_ids = list(
        dict.fromkeys([tokenizer.eos_id, *(token for token in tokenizer.stop_ids if 0 <= token < vocab_size)])
    )
    try:
        return llguidance.LLTokenizer(_with_tags_as_text(tokenizer), max(vocab_size, tokenizer.size), stop_ids)
    except ValueError as error:
        raise BlockzooError(
            f"llguidance cannot read this model's tokenizer ({error}). Leave the JSON schema out."
        ) from None


def _with_tags_as_text(tokenizer: Tokenizer) -> str:
    """The tokenizer as JSON. llguidance takes any added token like <b> for a special one, which no string may hold.

    So those become entries of the vocabulary itself.
    """
    stored = json.loads(tokenizer.core.to_str())
    vocabulary = stored["model"]["vocab"]
    added = stored["added_tokens"]
    if isinstance(vocabulary, dict):
        tags = [
            x
            for x in added
            if not x["special"] and re.fullmatch("<[!-~]*>", x["content"]) and x["id"] not in tokenizer.stop_ids
        ]
        vocabulary |= {token["content"]: token["id"] for token in added}  # so that the others keep their ids
        stored["added_tokens"] = [token for token in added if token not in tags]
    return json.dumps(stored)


def _unusable(reason: str) -> SchemaError:
    if "coerce_one_of" in reason:  # llguidance would advise one of its own options
        return SchemaError(
            "The JSON schema has a oneOf whose choices may overlap, which cannot be followed token by token. "
            "Use anyOf, or give each choice its own type or a required const."
        )
    if "regex parse error" in reason:
        return SchemaError("The JSON schema has a pattern that cannot be followed, as with a lookahead. Simplify it.")
    cause = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", reason.strip().splitlines()[0])
    return SchemaError(f"The JSON schema cannot be followed ({cause[:200]}). Mend or simplify it.")
