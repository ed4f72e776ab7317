"""Tokens that a checkpoint's settings add to those of its tokenizer.json, as `transformers` reads them."""

import logging
from collections.abc import Mapping
from typing import Any

import tokenizers

from blockzoo.errors import BlockzooError

log = logging.getLogger(__name__)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The special tokens that have a name, such as `bos_token`. Chat templates get each as a variable."""
    extra = settings.get("extra_special_tokens")
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {name: _text(token) for name, token in (named | (extra if isinstance(extra, dict) else {})).items()}
    return {name: text for name, text in texts.items() if text}


def add_numbered(
    core: tokenizers.Tokenizer, settings: Mapping[str, Any], older: Mapping[str, Any], source: str
) -> None:
    """Adds the tokens that `added_tokens_decoder` lists, or else the `older` added_tokens.json."""
    try:
        listed = settings.get("added_tokens_decoder") or {number: {"content": text} for text, number in older.items()}
        tokens = {
            int(number): tokenizers.AddedToken(token["content"], **{key: token[key] for key in _FLAGS if key in token})
            for number, token in listed.items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BlockzooError(f"The added tokens of {source} are not ids with their tokens. Download it again.") from None
    present = _added(core)
    missing = {number: tokens[number] for number in sorted(tokens) if tokens[number].content not in present}
    core.add_tokens(list(missing.values()))
    for number, token in missing.items():
        if (given := core.token_to_id(token.content)) != number:
            log.warning(
                "%s lists the added token %r as %d, but its tokenizer.json makes it %d, as it does in transformers. "
                "Check that the tokenizer's files belong together.",
                *(source, token.content, number, given),
            )
            break


def add_special(core: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Adds the special tokens that the settings only name."""
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    unnamed = [_text(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
    present = _added(core)
    core.add_special_tokens(
        [text for text in (*named_tokens(settings).values(), *unnamed) if text and text not in present]
    )


def _added(core: tokenizers.Tokenizer) -> set[str]:
    return {token.content for token in core.get_added_tokens_decoder().values()}


def _text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
