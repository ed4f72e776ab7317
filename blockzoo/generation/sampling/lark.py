"""Write a grammar in llguidance's dialect of Lark. Each method returns an expression that further rules can use."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.options.generation import LARGEST_SCHEMA

ANY_TEXT = "/(?s:.*)/"  # it never matches a special token
_IN_PATTERN = {"/": r"\/", "\n": r"\n", "\\\n": r"\n"}
_LARGEST_GRAMMAR = 2**22  # characters
# The lexer takes the longest match and never goes back. So a literal is cut where another, or JSON, may part from it.
_LEXEME = re.compile(r'(\n|\{|"[^"\n]*"|[:,] )')
# Free white space would let a model write it without end, and would leave few tokens forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ids = {text: index for index, text in tokenizer.added_tokens.items() if text.strip()}
        self._stop_ids = tokenizer.stop_ids
        self._names: dict[str, str] = {}  # by what follows the name in its definition
        self._size = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(name + definition for definition, name in self._names.items())])

    def rule(self, expression: str) -> str:
        return self._named("rule", f": {expression}")

    def either(self, expressions: Iterable[str]) -> str:
        return self.rule(" | ".join(expression or '""' for expression in expressions))

    def json(self, schema: Mapping[str, Any]) -> str:
        try:
            size = len(json.dumps(schema, allow_nan=False, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise BlockzooError(f"The JSON schema is not plain JSON ({error}). Mend it.") from None
        if size > LARGEST_SCHEMA:
            raise BlockzooError(
                f"The JSON schema has {size:,} characters, and the limit is {LARGEST_SCHEMA:,}. Shorten it."
            )
        if "x-guidance" in schema:  # it could switch off parts of the schema, or of JSON itself
            raise BlockzooError("The JSON schema has options for llguidance, which are not taken. Remove x-guidance.")
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")

    def literal(self, text: str) -> str:
        """The text, with each added token in it as that token. A stop token ends it, since it ends the answer."""
        parts: list[str] = []
        for piece in self._pieces(text):
            if self._ids.get(piece) in self._stop_ids:
                break
            parts += (
                [f"<[{self._ids[piece]}]>"] if piece in self._ids else map(quoted, filter(None, _LEXEME.split(piece)))
            )
        return " ".join(parts)

    def text(self, ruled_out: Iterable[str] = (), ending: str = "") -> str:
        """Any text with this ending, that matches none of the expressions."""
        return self._named("TEXT", f": {_without(ruled_out, ending)}")

    def matching(self, patterns: Iterable[str], mark: str) -> str:
        """A text that matches all the regular expressions, and then the first `mark`."""
        escaped = (re.sub(r"(?s)\\.|[/\n]", lambda x: _IN_PATTERN.get(x[0], x[0]), pattern) for pattern in patterns)
        text = " & ".join([*(f"/{pattern}/" for pattern in escaped), f"~({containing(mark.strip())})"])
        return self._named("TEXT", f": ({text}) {quoted(mark)}")

    def until(self, mark: str, ruled_out: Iterable[str] = ()) -> str:
        """Any text that matches none of the expressions, and then the first `mark`."""
        before, *others = self._pieces(mark)
        if not others:
            return self._named("rule", f"[lazy]: {self.text(ruled_out, mark)}")
        return f"{self.text([*ruled_out, containing(others[0])], before)} {self.literal(''.join(others))}"

    def _pieces(self, text: str) -> list[str]:
        """Texts, with the added tokens between them."""
        tokens = sorted((token for token in self._ids if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]

    def _named(self, kind: str, definition: str) -> str:
        self._size += len(definition)
        if self._size > _LARGEST_GRAMMAR:
            raise BlockzooError("The tools' schemas are too large to enforce. Offer fewer tools, or simplify them.")
        return self._names.setdefault(definition, f"{kind}_{len(self._names)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def containing(text: str) -> str:
    return f"{ANY_TEXT} {quoted(text)} {ANY_TEXT}"


def starting_with(text: str) -> str:
    return rf"/\s*/ {quoted(text)} {ANY_TEXT}"


def _without(ruled_out: Iterable[str], ending: str) -> str:
    return f"({ANY_TEXT} {quoted(ending)})" + "".join(f" & ~({expression})" for expression in ruled_out)
