"""Incremental detokenization, against decoding the whole continuation."""

import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.data.tokenizer import TextStream, Tokenizer


def byte_fallback_tokenizer():
    """As Llama 2's: a marked space starts a word, the text's first space is dropped, and other bytes are tokens."""
    symbols = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(symbols)}, [("▁", "a")], byte_fallback=True)
    core, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return core


BYTE_LEVEL, BYTE_FALLBACK = (
    Tokenizer({"tokenizer.json": core.to_str().encode()}, {"vocab_size": 999}, "test")
    for core in (tiny.byte_tokenizer(), byte_fallback_tokenizer())
)
texts = st.text(" abé咖🙂", min_size=1, max_size=8)


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte-level", "byte-fallback"])
@given(texts, texts)
def test_the_pieces_add_up_to_the_continuation(tokenizer, prompt, answer):
    prompt_ids, ids = (tokenizer.encode(text, add_special_tokens=False) for text in ("b" + prompt, answer))
    stream = TextStream(tokenizer, prompt_ids)
    assert "".join(stream.add([token]) for token in ids) == tokenizer.decode_after(prompt_ids, ids) == answer


@given(st.lists(st.integers(0, 259), max_size=12))
def test_invalid_bytes_stream_the_start_of_the_whole_text(ids):
    prompt = BYTE_LEVEL.encode("é", add_special_tokens=False)
    assert BYTE_LEVEL.decode_after(prompt, ids).startswith(TextStream(BYTE_LEVEL, prompt).add(ids))


def test_bytes_that_spoil_earlier_text_do_not_stop_the_stream():
    ids = [4 + byte for byte in "é".encode() + b"\xff"] + [1, 2]
    assert TextStream(BYTE_FALLBACK, [2]).add(ids) == "éab"
