"""From an answer's tokens to its text, whole and streamed."""

import json
from datetime import datetime

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.data.prompts import encode_prompt, lead_of
from blockzoo.data.tokenizer.tokenizer import TextStream, Tokenizer
from blockzoo.generation.answer_text import AnswerText


def tokenizer_of(core, template=tiny.TEMPLATE, date=None):
    files = {"tokenizer.json": core.to_str(), "tokenizer_config.json": json.dumps({"chat_template": template})}
    return Tokenizer({name: text.encode() for name, text in files.items()}, {"vocab_size": 999}, "test", date)


BYTE_LEVEL, BYTE_FALLBACK = map(tokenizer_of, (tiny.byte_tokenizer(), tiny.piece_tokenizer()))
with_each = pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["byte-level", "byte-fallback"])


@with_each
@given(st.text(" abé咖🙂\ufffd\xad", min_size=1, max_size=8))
def test_the_pieces_add_up_to_the_continuation(tokenizer, answer):
    ids, stream = tokenizer.encode(answer, add_special_tokens=False), TextStream(tokenizer)
    assert "".join(stream.add([token]) for token in ids) == tokenizer.decode_after(ids) == answer
    assert b"".join(map(tokenizer.token_bytes, ids)) == answer.encode()


@given(st.lists(st.integers(0, 259), max_size=12))
def test_invalid_bytes_give_the_librarys_text_and_a_stream_gives_its_start(ids):
    assert BYTE_LEVEL.decode_after(ids) == BYTE_LEVEL.decode(ids)
    assert BYTE_LEVEL.decode(ids).startswith(TextStream(BYTE_LEVEL).add(ids))


@with_each
def test_a_character_that_is_cut_short_spoils_no_other(tokenizer):
    ids = tokenizer.encode("綠茶紅", add_special_tokens=False)[:-1]
    assert (tokenizer.decode_after(ids), TextStream(tokenizer).add(ids)) == ("綠茶\ufffd", "綠茶")


def test_invalid_bytes_do_not_stop_the_stream():
    ids = [4 + byte for byte in "é".encode() + b"\xff"] + [1, 2]
    assert TextStream(BYTE_FALLBACK).add(ids) == "é\ufffdab"


SPACED = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"


@pytest.mark.parametrize(
    ("tokenizer", "of_a_chat"),
    [(BYTE_FALLBACK, " a"), (tokenizer_of(tiny.byte_tokenizer(), SPACED), " a"), (BYTE_LEVEL, "  a")],
    ids=["the tokenizer's", "the template's", "the model's"],
)
def test_a_space_that_opens_every_answer_is_no_part_of_it(tokenizer, of_a_chat):
    def text(prompt, raw):
        answer = AnswerText(tokenizer, lead_of(tokenizer, prompt, raw=raw), ())
        for token in tokenizer.encode("  a", add_special_tokens=False):
            answer.add(token)
        return answer.text

    assert text("Hi", raw=False) == text([{"role": "user", "content": "Hi"}], raw=True) == of_a_chat
    assert text("Hi", raw=True) == text([1, 2], raw=False) == "  a"


@pytest.mark.parametrize("date", [None, datetime(2020, 1, 2)])
def test_a_prompt_has_its_own_time_unless_a_run_fixes_it(date):
    tokenizer = tokenizer_of(tiny.byte_tokenizer(), "{{ strftime_now('%c %f') }}" + tiny.TEMPLATE, date)
    first, second = (encode_prompt(tokenizer, "Hi", raw=False) for _ in range(2))
    assert (first == second) == bool(date)
