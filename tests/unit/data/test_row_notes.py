"""Whatever a row holds reaches the tokens, or is counted in a note, or is refused."""

import json
import logging

import pytest
import tiny

from blockzoo import BlockzooError
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.preview import Preview

CLEAN = tiny.chat("Tea?", "Yes.")
ASKED, ANSWER = CLEAN["messages"]


@pytest.fixture
def read(llama, caplog):
    def records(rows, **options):
        with caplog.at_level(logging.INFO, "blockzoo"):
            return list(Preview(llama, rows, Keywords(options, *TRAINING_GROUPS)).records())

    return records


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": [ASKED, ANSWER | {"reasoning": "Hm"}]}, "1 of 2 rows have reasoning that the chat template"),
        (CLEAN | {"tools": [{"name": "brew"}]}, "1 of 2 rows have 'tools' that the chat template leaves out"),
        (CLEAN | {"chat_template_kwargs": {"terse": True}}, "1 of 2 rows have 'terse' that"),
        (tiny.chat("Tea?", "Yes.", "More?", " "), "1 of 2 rows have an empty answer"),
        (tiny.chat("Tea?", "Yes.", "More?"), "1 of 2 rows end in messages that no scored answer follows"),
        (CLEAN | {"rating": 5, "empty": None}, "Keys that are not read: 'rating' (1 of 2 rows)."),
        (CLEAN | {"functions": "boil, pour"}, "Keys that are not read: 'functions' (1 of 2 rows)."),
        ({"instruction": "Tea?", "output": "Yes.", "text": "Yes. It is hot."}, "not read: 'text' (1 of 2 rows)."),
        ({"messages": [ASKED | {"mood": "calm"}, ANSWER]}, "Keys that are not read: 'mood' (1 of 2 rows)."),
    ],
)
def test_what_the_tokens_lack_is_counted(read, caplog, row, note):
    first, second = read([CLEAN, row])
    assert first == second and note in caplog.text


@pytest.mark.parametrize("content", ["", " \n", None, [], "<think>Hm</think>", "[THINK]Hm[/THINK]"])
def test_an_empty_answer_is_never_taught(read, caplog, content):
    assert len(read([CLEAN, tiny.chat("Tea?", content)])) == 1
    assert "1 of 2 rows skipped for having no answer" in caplog.text and "row 2" in caplog.text
    with pytest.raises(BlockzooError, match="nothing to score"):
        read([tiny.chat("Tea?", content)])


@pytest.mark.parametrize(
    "row",
    [tiny.chat("a<turn>", "b"), tiny.chat("a", "b<end>c"), {"text": "a<end>b"}, {"prompt": "<pad>", "completion": "b"}],
)
def test_special_tokens_that_are_spelled_out_are_counted(read, caplog, row):
    read([row])
    assert "1 of 1 rows spell out a special token" in caplog.text


def test_clean_rows_give_no_note(read, caplog):
    read([CLEAN, {"text": "a<end>"}, {"prompt": "a", "completion": "b"}, {"instruction": "a", "output": "b"}])
    assert not caplog.text


def test_nan_is_an_empty_cell(read):
    assert read([{"instruction": "Tea?", "input": float("nan"), "output": "Yes."}]) == read([CLEAN])


def test_other_columns_do_not_matter_once_one_is_chosen(read):
    row = {"text": "Tea", "image": "cup.png", "chosen": "a"}
    assert read([row], columns="text=text") == read([{"text": "Tea"}])
    with pytest.raises(BlockzooError, match="does not support"):
        read([row])


def test_a_prompt_may_be_text_that_looks_like_messages(read):
    prompt = json.dumps([ASKED])
    (record,) = read([{"prompt": prompt, "completion": "A question."}])
    assert record["token_ids"] == [*tiny.byte_tokenizer().encode(prompt + "A question.").ids, tiny.END]


@pytest.mark.parametrize("content", ["<reason>Rain</reason>", "<channel><id>4</id></channel>", "[Reason] a [/Reason]"])
def test_markup_is_an_answer(read, caplog, content):
    (record,) = read([tiny.chat("Why?", content)])
    assert content in tiny.byte_tokenizer().decode(record["token_ids"]) and not caplog.text


@pytest.mark.parametrize(
    "row", [{"prompt": "Tea? Hot?", "completion": "Yes."}, {"instruction": "Tea?", "input": "Hot?", "output": "Yes."}]
)
def test_a_text_that_repeats_the_row_is_counted_and_not_read(read, caplog, row):
    assert read([row | {"text": "Task: Tea? Hot? Reply: Yes."}]) == read([row]) and "not read: 'text'" in caplog.text


def test_a_prompt_may_be_json_with_a_repeated_key(read):
    assert len(read([{"prompt": '{"a": 1, "a": 2}', "completion": "The key is repeated."}])) == 1
