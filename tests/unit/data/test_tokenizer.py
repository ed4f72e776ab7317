"""The tokenizer gives the ids that transformers gives, whichever file names a token and however long the text is."""

import json
from unittest import mock

import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.data.tokenizer import pieces
from blockzoo.data.tokenizer.tokenizer import Tokenizer

WORDS = ["green", "tea", "steeps", "in", "é", "茶", "42"]
NEXT_ID = tiny.byte_tokenizer().get_vocab_size()


def opened(core, **files):
    content = {f"{name}.json": json.dumps(value) for name, value in files.items()} | {"tokenizer.json": core.to_str()}
    return Tokenizer({name: text.encode() for name, text in content.items()}, {"vocab_size": 999}, "test")


def trained(pre_tokenizer, normalizer=None):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace() if pre_tokenizer is None else pre_tokenizer
    corpus = [f"{first} {second}.\n{first}" for first in WORDS for second in WORDS]
    core.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(vocab_size=90, show_progress=False))
    core.pre_tokenizer = pre_tokenizer
    if normalizer:
        core.normalizer = normalizer
    return core


_LLAMA2 = tokenizers.normalizers.Sequence(
    [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
)
CORES = {
    "bytes": trained(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "metaspace": trained(tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")),
    "prepended": trained(None, _LLAMA2),
}


@pytest.mark.parametrize("core", CORES.values(), ids=CORES)
@given(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([" ", ".\n", "  "])), min_size=5, max_size=30))
def test_text_in_pieces_gives_the_tokens_of_the_whole(core, words):
    text = "".join(f"{word}{gap}in tea " for word, gap in words)
    whole = core.encode(text)
    with mock.patch.object(pieces, "PIECE", 24):
        assert len(list(pieces.pieces_of([text]))) > 1
        assert opened(core).encode_with_ends(text) == (whole.ids, [end for _, end in whole.offsets])


@given(st.lists(st.text("ab \n", max_size=40), max_size=4))
def test_pieces_lose_nothing_and_stay_small(texts):
    with mock.patch.object(pieces, "PIECE", 8):
        cut = list(pieces.pieces_of(texts))
    assert "".join(cut) == "".join(texts) and max(map(len, cut)) <= 16


@pytest.mark.parametrize("text", ["tea", "<pad>tea"])
def test_text_gets_one_bos(text):
    core = tiny.byte_tokenizer()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<pad> $A", special_tokens=[("<pad>", 0)])
    assert opened(core).encode(text, add_special_tokens=True) == core.encode("tea").ids


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"added_tokens_decoder": {NEXT_ID: {"content": "<cup>", "special": False}}}},
        {"tokenizer_config": {"additional_special_tokens": ["<cup>"]}},
        {"tokenizer_config": {"pad_token": "<cup>"}},
        {"tokenizer_config": {}, "added_tokens": {"<cup>": NEXT_ID}},
    ],
)
def test_a_token_that_only_the_settings_name_is_one_id(tmp_path, files):
    transformers = pytest.importorskip("transformers")
    (core := tiny.byte_tokenizer()).save(str(tmp_path / "tokenizer.json"))
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    ids = opened(core, **files).encode("a<cup>b", add_special_tokens=False)
    assert ids[1] == NEXT_ID and ids == transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path).encode("a<cup>b")
