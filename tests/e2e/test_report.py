"""Where drafts are accepted: the figures of `eval`, and its --report. tests/browser opens that in a browser."""

import re
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from reports import HOSTILE, SHOWN, always_right, page_of

import blockzoo
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.example import Example
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.parsing.calls import FAMILIES
from blockzoo.generation.parsing.formats import ReasoningFormat
from blockzoo.generation.parsing.kinds import kinds_of
from blockzoo.generation.parsing.parser import ExpectedAnswer
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from blockzoo.training.evaluation.acceptance import DraftCounts, Token, tokens_of
from blockzoo.training.evaluation.report import page_writer
from blockzoo.training.evaluation.speed_up import questions_of

CALL = '<tool_call>\n{"name": "brew", "arguments": {}}\n</tool_call>'
EXPECTED = ExpectedAnswer(ReasoningFormat("<think>", "</think>"), "possible", FAMILIES["Hermes"], {"brew": {}})


def text_of(page):
    return unescape(re.sub("<[^>]*>", "", page))


def test_eval_counts_the_drafts_of_a_head_that_is_always_right(llama, cli, tmp_path):
    """A narrow pass drafts and writes a token, and the next writes four: 1 + 1 + 4 + 1 + 2 tokens, in five passes."""
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.CHATS[:1])
    flags = always_right(llama, tmp_path) | {"data": data, "max_new_tokens": 9}
    files = {"report": tmp_path / "new/report.html", "output": tmp_path / "answers.jsonl"}
    (scores,) = cli("eval", generate=True, json=True, **flags, **files).records
    assert scores["acceptance_by_kind"] == {"reasoning": None, "calls": None, "content": 4 / 9}
    assert (scores["acceptance_by_depth"], scores["schedule"]) == ({"0-127": 4 / 9}, "separate")
    assert [row["passes"] for row in tiny.read_rows(files["output"])] == [5]
    assert list(files["report"].parent.iterdir()) == [files["report"]]
    page = files["report"].read_text(encoding="utf-8").replace("&lt;", "x")
    assert ">xx<mark>xxx</mark>xx<mark>x</mark>x</dd>" in page

    out = cli("eval", **flags | {"max_new_tokens": 4}).out
    assert "by slot: 100%  100%  -\n" in out and "reasoning -, calls -, content 25%\n" in out and "schedule" not in out


@pytest.mark.parametrize(
    ("block", "parts"),
    [
        ("possible", [("reasoning", "\n<think>Hm.</think>"), ("content", "\nOne tea.\n"), ("calls", CALL)]),
        ("open", [("reasoning", f"Maybe {CALL}</think>"), ("calls", f"\n\n{CALL}\n{CALL}\n")]),
        ("possible", [("calls", CALL), ("content", " Done.")]),
        ("possible", [("content", f"Write <think>, or {CALL.replace('brew', 'pour')}")]),
        ("possible", [("reasoning", "<think>Cut sho")]),
        ("closed", [("content", " ")]),
    ],
)
def test_each_character_has_the_kind_that_the_parser_reads_it_as(block, parts):
    text = "".join(part for _, part in parts)
    assert kinds_of(text, EXPECTED._replace(block=block)) == [kind for kind, part in parts for _ in part]


def test_tokens_spell_the_answer_and_the_last_of_each_pass_is_no_draft(llama):
    ids = [*tiny.byte_tokenizer().encode(" <think></think>é!").ids, tiny.END]
    answer = SimpleNamespace(token_ids=ids, trace=SimpleNamespace(passes=[0, *[1] * 15, 2, 2, 3, 3]))
    request = SimpleNamespace(prompt=[0] * 5, lead=" ", expected=EXPECTED)
    tokens = tokens_of(answer, request, CheckpointMetadata.read(llama).tokenizer)
    assert "".join(token.text for token in tokens) == "<think></think>é!"
    assert tokens[-5:] == [
        (">", "reasoning", 20, False),
        ("", "content", 21, True),
        ("é", "content", 22, False),
        ("!", "content", 23, True),
        ("", "content", 24, False),
    ]


def test_depths_are_counted_in_ranges_that_double():
    (counts := DraftCounts()).add([Token("", "calls", depth, depth % 2 == 0) for depth in (128, 255, 512, 1024, 2047)])
    shares = {depths: count.share for depths, count in counts.by_depth.items()}
    assert shares == {"0-127": None, "128-255": 0.5, "256-511": None, "512-1023": 1, "1024-2047": 0.5}


def test_users_text_stays_text():
    page = page_of([HOSTILE], prompt=HOSTILE, name=HOSTILE)
    assert text_of(page).count(SHOWN) == 5 and "<script" not in page and page.isascii()


def test_a_page_stays_small_and_says_what_it_left_out():
    page = page_of([" word"] * 5000, prompt="z" * 9000, answers=3000, speeds=[])
    assert len(page) < 2_000_000 and page.count("<article>") == 100
    for note in ("100 of the 3,000", "Answer 1 ", "Answer 3,000 ", "tokens: 3,800", "this: 8,500", "no estimate"):
        assert note in text_of(page)


def test_the_advice_is_the_peak_unless_plain_decoding_is_faster():
    assert "Set num_speculative_tokens to 2, for about 1.50x" in text_of(page_of(["a"]))
    assert "No number of drafts is expected to beat" in text_of(page_of(["a"], speeds=[0.9, 0.8]))
    of_trees = text_of(page_of(["a"], speeds=[1.5, 2.0], schedule="tree"))
    assert "were trees" in of_trees and "for about" not in of_trees


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("old.html", "exists already"),
        ("link.html", "exists already"),
        ("old.html/new.html", "cannot be written"),
        ("new.json", "must end in .html"),
        ("gs://bucket/new.html", "is a URL"),
    ],
)
def test_a_bad_path_is_refused_before_the_model_is_opened(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.html").write_text("old")
    (tmp_path / "link.html").symlink_to("nowhere")
    with pytest.raises(blockzoo.BlockzooError, match=message):
        blockzoo.evaluate("./none", tiny.CHATS, report=name)
    assert len(list(tmp_path.iterdir())) == 2 and (tmp_path / "old.html").read_text() == "old"


def test_a_report_needs_drafts_and_a_failure_leaves_no_file(llama, random_head, tmp_path):
    for options in ({}, {"draft": random_head, "schedule": "plain"}):
        with pytest.raises(blockzoo.BlockzooError, match="--report shows drafts"):
            blockzoo.evaluate(llama, tiny.CHATS, report=tmp_path / "report.html", **options)
    assert not any(tmp_path.iterdir())


def test_a_file_that_appears_during_the_work_is_kept(tmp_path, caplog):
    with page_writer(path := tmp_path / "report.html") as write:
        path.write_text("theirs")
        write("ours")
    assert (path.read_text(), (tmp_path / "report.html.partial").read_text()) == ("theirs", "ours")
    assert "report.html.partial" in caplog.text


def test_the_report_of_a_run_with_a_head_asks_for_every_answer_of_a_chat(llama):
    ids = tiny.byte_tokenizer().encode("Q:call<end>R:more R:done<end>").ids
    chat = Example(np.array(ids), ((2, 7), (9, 14), (16, 21)))
    questions = questions_of(GenerationSetup(llama, Keywords({}, *GENERATION_GROUPS)), [chat] * 20, 24)
    asked = [(request.prompt, reference) for request, reference in questions]
    assert asked[:3] == [(ids[:2], "call"), (ids[:9], None), (ids[:16], "done")] and len(asked) == 32
