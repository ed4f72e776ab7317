"""A checkpoint's tokenizer, special tokens and chat template, read without `transformers`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from blockzoo.data.chat_template import ChatTemplate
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
)
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "mask_token")


class Tokenizer:
    def __init__(
        self, files: Mapping[str, bytes], config: Mapping[str, Any], source: str, date: datetime | None = None
    ) -> None:
        """`date` is what the chat template's `strftime_now` formats. The default is the present."""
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
        tokens = {name: self._settings[name] for name in _SPECIAL_TOKENS if self._settings.get(name)}
        self._special = {name: token["content"] if isinstance(token, dict) else token for name, token in tokens.items()}

        self.added_tokens = {index: token.content for index, token in self.core.get_added_tokens_decoder().items()}
        self.mask_id = self._special_id("mask_token")
        candidates = (self._special_id("eos_token"), config.get("eos_token_id"))
        candidates += (self._json("generation_config.json").get("eos_token_id"),)  # type: ignore[assignment]
        stops = [index for ids in candidates for index in (ids if isinstance(ids, list) else [ids])]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(index for index in stops if isinstance(index, int)))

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
        text = self._json("chat_template.json").get("chat_template") or self._settings.get("chat_template")
        if "chat_template.jinja" in self._files:
            text = self._files["chat_template.jinja"].decode("utf-8", errors="replace")
        if isinstance(text, list):
            text = {entry.get("name"): entry.get("template") for entry in text}.get("default")
        return ChatTemplate(text, self._special, self._date) if text else None

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise BlockzooError(
                f"{self._source} has no chat template, so it cannot take messages. Use an instruct model, "
                "put a chat_template.jinja in its folder, or give the text as plain strings."
            )
        return self.template

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """`add_special_tokens` adds what the tokenizer puts around plain text, such as BOS. Templates add their own."""
        return self.checked(self._encoding(text, add_special_tokens).ids)

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in the text each token ends."""
        encoding = self._encoding(text, add_special_tokens=False)
        return self.checked(encoding.ids), [end for _, end in encoding.offsets]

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

    def _encoding(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BlockzooError(
                f"The text holds {text[error.start]!a}, which is not a whole Unicode character. Remove it."
            ) from None
        return self.core.encode(text, add_special_tokens=add_special_tokens)

    def _special_id(self, name: str) -> int | None:
        return self.core.token_to_id(self._special[name]) if name in self._special else None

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
