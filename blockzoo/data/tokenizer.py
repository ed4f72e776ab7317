"""A checkpoint's tokenizer, special tokens and chat template, read without `transformers`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from blockzoo.data.added_tokens import add_numbered, add_special, named_tokens
from blockzoo.data.chat_template import ChatTemplate
from blockzoo.data.pieces import pieces_of
from blockzoo.errors import BlockzooError
from blockzoo.files import parse_json_object

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
)


class Tokenizer:
    def __init__(
        self,
        files: Mapping[str, bytes],
        config: Mapping[str, Any],
        source: str,
        date: datetime | None = None,
        *,
        adds_tokens: bool = True,
    ) -> None:
        """`date` is what the chat template's `strftime_now` formats. The default is the present.

        Without `adds_tokens`, it knows only the tokens of tokenizer.json.
        """
        if "tokenizer.json" not in files and "tiktoken.model" in files:
            raise BlockzooError(
                f"{source} holds a tiktoken.model and no tokenizer.json, and blockzoo runs no code from a checkpoint. "
                "Make one with transformers' convert_tiktoken_to_fast, as docs/models.md shows, and put it there."
            )
        if "tokenizer.json" not in files:
            raise BlockzooError(f"{source} holds no tokenizer.json. Copy the model's tokenizer files into it.")
        try:
            self.core = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises nothing narrower
            raise BlockzooError(f"{source}/tokenizer.json cannot be read ({error}). Download it again.") from None
        self.core.no_truncation()
        self.core.no_padding()
        self._files, self._source, self._vocab_size = files, source, config["vocab_size"]
        self._date = date or datetime.now()
        self._settings = self._json("special_tokens_map.json") | {
            key: value for key, value in self._json("tokenizer_config.json").items() if value is not None
        }
        self.special_tokens = named_tokens(self._settings)

        if adds_tokens:
            add_numbered(self.core, self._settings, self._json("added_tokens.json"), source)
        self.mask_id = self._special_id("mask_token")
        candidates = (self._special_id("eos_token"), config.get("eos_token_id"))
        candidates += (self._json("generation_config.json").get("eos_token_id"),)  # type: ignore[assignment]
        stops = [index for ids in candidates for index in (ids if isinstance(ids, list) else [ids])]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(index for index in stops if isinstance(index, int)))
        if adds_tokens:  # only now, since a token that gets its id here has no trained row
            add_special(self.core, self._settings)
        self.added_tokens = {index: token.content for index, token in self.core.get_added_tokens_decoder().items()}

    @cached_property
    def size(self) -> int:
        """One more than the highest id."""
        return max(self.core.get_vocab().values()) + 1

    @property
    def eos_id(self) -> int:
        if not self.stop_ids:
            raise BlockzooError(f"{self._source} names no EOS token. Set eos_token in its tokenizer_config.json.")
        return self.checked(self.stop_ids[:1])[0]

    @cached_property
    def template(self) -> ChatTemplate | None:
        """As in transformers, template files beat the key in the settings, which may hold several by name."""
        given = self._json("chat_template.json").get("chat_template") or self._settings.get("chat_template")
        if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
            given = {entry.get("name"): entry.get("template") for entry in given}
        named: dict[Any, Any] = given if isinstance(given, dict) else {"default": given}
        sources = {} if "chat_template.jinja" in self._files else dict(named)
        for name, content in self._files.items():
            if name.endswith(".jinja"):
                key = "default" if name == "chat_template.jinja" else PurePosixPath(name).stem
                sources[key] = content.decode("utf-8-sig", errors="replace")
        sources = {name: source for name, source in sources.items() if source}
        if not all(isinstance(source, str) for source in sources.values()):
            raise BlockzooError(f"The chat template of {self._source} is not text. Download its files again.")
        return ChatTemplate(sources, self.special_tokens, self._date) if sources else None

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise BlockzooError(
                f"{self._source} has no chat template, so it cannot take messages. Use an instruct model, "
                "put a chat_template.jinja in its folder, or give the text as plain strings."
            )
        return self.template

    def unread_variables(self, names: Iterable[str]) -> list[str]:
        """The names that no chat template of the model mentions."""
        template = self.require_template()
        return [name for name in names if name not in template.names({}) | template.names({"tools": []})]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """`add_special_tokens` adds what the tokenizer puts around plain text, such as BOS. Templates add their own."""
        return [index for ids in self.encode_stream([text], add_special_tokens=add_special_tokens) for index in ids]

    def encode_stream(self, texts: Iterable[str], *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields the ids of the joined texts, a piece at a time. Text that spells out its BOS gets no second one."""
        before, after = self._around_text if add_special_tokens else ([], [])
        last: list[int] = []
        for ids, _ in self._encode_pieces(texts):
            yield (last := ids if ids[: len(before)] == before else before + ids)
            before = []
        if after and last[-len(after) :] != after:
            yield after

    def encode_with_ends(self, text: str, enough: float = math.inf) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each token ends. It may stop early, once it has `enough` of them."""
        all_ids, all_ends = [], []
        for ids, ends in self._encode_pieces([text]):
            all_ids += ids
            all_ends += ends
            if len(all_ids) >= enough:
                break
        return all_ids, all_ends

    def spelled_special(self, text: str) -> str | None:
        """The first special token that the text spells out."""
        return found[0] if (found := self._special_pattern.search(text)) else None

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.core.decode(list(token_ids), skip_special_tokens=False)

    def decode_each(self, token_ids: Sequence[int]) -> list[str]:
        """A text for each token. A character that spans tokens goes to the last of them."""
        stream = TextStream(self)
        return [stream.add([token_id]) for token_id in token_ids]

    def decode_after(self, prompt: Sequence[int], token_ids: Sequence[int]) -> str:
        """The text of a continuation. Decoded alone, it would lose a leading space under some tokenizers."""
        before, whole = self.decode(prompt), self.decode([*prompt, *token_ids])
        return whole.removeprefix(before) if whole.startswith(before) else self.decode(token_ids)

    def checked(self, token_ids: Sequence[int]) -> list[int]:
        """The ids, if all are in the vocabulary. JAX would not raise for an index out of range."""
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocab_size):
            outside = next(index for index in token_ids if not 0 <= index < self._vocab_size)
            raise BlockzooError(
                f"The token id {outside} is outside the model's vocabulary of {self._vocab_size}. "
                "Use the tokenizer that belongs to the model."
            )
        return list(token_ids)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        tokens = (token.content for token in self.core.get_added_tokens_decoder().values() if token.special)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _around_text(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before plain text, and after it."""
        encoding = self.core.encode("a")
        own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        ids = self.checked(encoding.ids)
        return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids, [])

    def _encode_pieces(self, texts: Iterable[str]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the ids of each piece, and where in the whole text they end."""
        offset, context = 0, ""
        for piece in pieces_of(texts):
            # Some tokenizers put a space before a text. So a later piece follows a character, whose tokens are dropped.
            encoding, skipped = self._encoding(context + piece), self._encoding(context).ids if context else []
            if skipped and encoding.ids[: len(skipped)] != skipped:  # it has merged with the piece
                encoding, skipped, context = self._encoding(piece), [], ""
            start = offset - len(context)
            ends = [start + end for _, end in encoding.offsets[len(skipped) :]]
            yield self.checked(encoding.ids[len(skipped) :]), ends
            offset, context = offset + len(piece), piece[-1:]

    def _encoding(self, text: str) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BlockzooError(
                f"The text holds {text[error.start]!a}, which is not a whole Unicode character. Remove it."
            ) from None
        return self.core.encode(text, add_special_tokens=False)

    def _special_id(self, name: str) -> int | None:
        return self.core.token_to_id(self.special_tokens[name]) if name in self.special_tokens else None

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json_object(self._files[name], f"{self._source}/{name}") if name in self._files else {}


class TextStream:
    """Incremental detokenization: the text that each new token adds after a prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        # The stream would repeat a prompt that ends inside a character, so such a prompt gives no context.
        context = [] if tokenizer.decode(prompt).endswith("\ufffd") else list(prompt)
        self._core, self._stream = tokenizer.core, DecodeStream(context, skip_special_tokens=False)

    def add(self, token_ids: Sequence[int]) -> str:
        """The new text. If a token ends inside a character, that character waits for the next one."""
        return "".join(map(self._add_one, token_ids))

    def _add_one(self, token_id: int) -> str:
        try:
            return self._stream.step(self._core, token_id) or ""
        except Exception:  # the library raises nothing narrower
            # Invalid bytes have changed text that was given already. The stream goes on from this token.
            self._stream = DecodeStream(skip_special_tokens=False)
            return self._stream.step(self._core, token_id) or ""
