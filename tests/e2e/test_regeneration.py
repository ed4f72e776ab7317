"""--regenerate, up to the point where training would start."""

import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.generation.generator import Generator

OPTIONS = {"objective": "block_draft", "regenerate": True, "max_new_tokens": 5}


class Started(Exception):
    pass


@pytest.fixture
def regenerate(llama, tmp_path, monkeypatch):
    def start(*_):
        raise Started

    def run(data, **options):
        with pytest.raises(Started):
            blockzoo.train(llama, data, tmp_path / "out", **OPTIONS | options)
        return tiny.read_rows(tmp_path / "out/answers.jsonl")

    monkeypatch.setattr("blockzoo.training.launch.Run", start)
    return run


def test_each_turn_is_answered_after_the_bases_own_earlier_ones(llama, regenerate):
    def answered(*messages):
        return [
            *messages,
            {"role": "assistant", "content": blockzoo.generate(llama, [messages], max_new_tokens=5)[0].text},
        ]

    hi, given, again, _ = tiny.CHATS[1]["messages"]
    kept = given | {"weight": 0}
    rows = [tiny.CHATS[1], {"messages": [hi]}, {"prompt": "Hi", "completion": "?"}, {"messages": [hi, kept, again]}]
    expected = [answered(*answered(hi), again), answered(hi), answered(hi), answered(hi, kept, again)]
    assert [row["messages"] for row in regenerate(rows)] == expected


def test_sampled_answers_differ_by_row_and_are_the_same_after_a_resume(regenerate, tmp_path):
    rows = regenerate([{"prompt": "Hi"}] * 4, temperature=1.0)
    assert len({row["messages"][1]["content"] for row in rows}) == 4
    tiny.write_rows(tmp_path / "out/answers.jsonl", rows[:2])
    assert regenerate([{"prompt": "Hi"}] * 4, temperature=1.0) == rows


def test_it_resumes_after_the_last_whole_row(regenerate, tmp_path, monkeypatch):
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"question": f"{number}?"} for number in range(7)])
    whole, file = regenerate(data, columns="prompt=question"), tmp_path / "out/answers.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:4]) + lines[4][:9])
    counts, answer = [], Generator.answer
    monkeypatch.setattr(Generator, "answer", lambda self, rows: counts.append(len(rows)) or answer(self, rows))
    assert regenerate(data, columns="prompt=question") == regenerate(data, columns="prompt=question") == whole
    assert counts == [3]

    with pytest.raises(BlockzooError, match="answers other data"):
        regenerate(tiny.CHATS)
    with pytest.raises(BlockzooError, match="write over its own data"):
        regenerate(file, accept_changed_data=True)
    assert len(regenerate(tiny.CHATS, accept_changed_data=True)) == len(tiny.CHATS)
    assert tiny.read_rows(tmp_path / "out/answers.jsonl.old") == whole


def test_a_prompt_that_leaves_no_room_is_reported(regenerate, caplog):
    rows = regenerate([tiny.chat("?" * 50, "Long."), tiny.chat("Hi", "Short.")], max_length=30)
    assert [row["messages"][1]["content"] in ("Long.", "Short.") for row in rows] == [True, False]
    assert "skipped as too long" in caplog.text and "1 answers were cut" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"), [([*tiny.CHATS, {"text": "Once"}], "5: .*plain text"), (iter(tiny.CHATS), "takes no stream")]
)
def test_data_without_prompts_is_refused_before_any_is_answered(regenerate, tmp_path, data, message):
    with pytest.raises(BlockzooError, match=message):
        regenerate(data)
    assert not (tmp_path / "out").exists()
