"""A checkpoint's tokenizer, special tokens and chat template, read without `transformers`."""

import codecs
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import tokenizers

from blockzoo.data.chat.template import ChatTemplate
from blockzoo.data.chat.template_files import template_sources
from blockzoo.data.tokenizer.added_tokens import add_numbered, add_special, named_tokens
from blockzoo.data.tokenizer.pieces import pieces_of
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

# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)}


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
                "Make one with transformers' convert_tiktoken_to_fast, as docs/guides/troubleshooting.md shows."
            )
        if "tokenizer.json" not in files:
            raise BlockzooError(f"{source} holds no tokenizer.json. Copy the model's tokenizer files into it.")
        try:
            self.core = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        except Exception as error:  # the library raises nothing narrower
            raise BlockzooError(f"{source}/tokenizer.json cannot be read ({error}). Download it again.") from None
        self.core.no_truncation()
        self.core.no_padding()
        self._files = files
        self._source = source
        self._vocab_size = config["vocab_size"]
        self._date = date
        self._bytes: dict[int, bytes] = {}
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
        sources = template_sources(self._files, self._settings, self._source)
        return ChatTemplate(sources, self.special_tokens, self._date or datetime.now()) if sources else None

    def template_for_prompt(self) -> ChatTemplate:
        """The chat template, with `strftime_now` at the present time unless the tokenizer has a fixed date."""
        return self.require_template().at(self._date or datetime.now())

    @cached_property
    def opens_answers_with_space(self) -> bool:
        """Whether a space before a chat's answer is the template's or the tokenizer's, and no part of the text."""
        spaced = self.encode(" b", add_special_tokens=False)
        if self.decode_after(spaced) == " " + self.decode(spaced):
            return True
        with suppress(BlockzooError):
            template = self.require_template()
            asked = [{"role": "user", "content": "a"}]
            prompt = template.render(asked, {}, add_generation_prompt=True)
            return template.render([*asked, {"role": "assistant", "content": "b"}], {}).startswith(prompt + " b")
        return False

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise BlockzooError(
                f"{self._source} has no chat template, so it cannot take messages. Use an instruct model, "
                "put a chat_template.jinja in its folder, or give the text as plain strings."
            )
        return self.template

    def require_stop_after_answers(self) -> None:
        """Training teaches a model to end an answer in the special token that its template writes there."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "Hello."}]
        closing = self.require_template().render(chat, {}).rpartition("Hello.")[2]
        stops = set(self.stop_ids).intersection(self.encode(closing, add_special_tokens=False))
        if not stops and (token := self.spelled_special(closing)):
            raise BlockzooError(
                f"The chat template ends an answer in {token}, which is no stop token of {self._source}, so the model "
                "would never stop. End answers in {{ eos_token }}, or add that token's id to eos_token_id in "
                "generation_config.json."
            )

    def unread_variables(self, names: Iterable[str]) -> list[str]:
        """The names that no chat template of the model mentions."""
        template = self.require_template()
        return [name for name in names if name not in template.names({}) | template.names({"tools": []})]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The text's ids. `add_special_tokens` adds BOS and the like, which a chat template writes itself."""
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
        all_ids = []
        all_ends = []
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

    def decode_after(self, token_ids: Sequence[int]) -> str:
        """The text of a continuation. `decode` may drop its first space, or a whole run of bytes for one cut short."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which may be only a part of a character."""
        if token_id not in self._bytes:
            piece = self.core.id_to_token(token_id) or ""
            before = self._letter
            text = self.decode([*before, token_id]).removeprefix(self.decode(before))
            if "\ufffd" not in text or "\ufffd" in piece:
                self._bytes[token_id] = text.encode()
            elif fallback := re.fullmatch("<0x(..)>", piece):
                self._bytes[token_id] = bytes.fromhex(fallback[1])
            else:
                self._bytes[token_id] = bytes(_BYTE_OF[symbol] for symbol in piece)
        return self._bytes[token_id]

    @cached_property
    def _letter(self) -> list[int]:
        return self._encoding("a").ids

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
        offset = 0
        context = ""
        for piece in pieces_of(texts):
            # Some tokenizers put a space before a text. So a later piece follows a character, whose tokens are dropped.
            encoding = self._encoding(context + piece)
            skipped = self._encoding(context).ids if context else []
            if skipped and encoding.ids[: len(skipped)] != skipped:  # it has merged with the piece
                encoding = self._encoding(piece)
                skipped = []
                context = ""
            start = offset - len(context)
            ends = [start + end for _, end in encoding.offsets[len(skipped) :]]
            yield self.checked(encoding.ids[len(skipped) :]), ends
            offset += len(piece)
            context = piece[-1:]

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
    """Incremental detokenization: the text that each new token adds."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token_ids: Sequence[int]) -> str:
        """The new text. If a token ends inside a character, that character waits for the next one."""
        return self._utf8.decode(b"".join(map(self._tokenizer.token_bytes, token_ids)))
