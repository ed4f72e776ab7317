"""`train --with-head`: a fine-tune, a head for it, and a report, from one command."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.export.engines import serving_commands

ROWS = [tiny.chat("Tea?", "Green tea, no milk."), tiny.chat("Hi", "Hello, and welcome!")]
HELD_OUT = [*ROWS, tiny.chat("Tea?", "Black tea, no milk.")]
TUNING = {"max_steps": 80, "batch_size": 1, "row_length": 96, "learning_rate": 0.02}
HEAD = {"with_head": "dspark", "head_steps": 60, "head_learning_rate": 0.02, "max_new_tokens": 24, "draft_slots": 4}


def run(base, folder, **changes):
    return blockzoo.train(base, ROWS, folder, eval_data=HELD_OUT, **TUNING | HEAD | changes)


def card_of(folder):
    return huggingface_hub.metadata_load(folder / "README.md"), (folder / "README.md").read_text()


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    """The run's folder, its result, and the stages that it showed."""
    folder, stages = tmp_path_factory.mktemp("with-head") / "out", []
    return folder, run(llama, folder, on_progress=lambda stage, *_: stages.append(stage)), list(dict.fromkeys(stages))


def test_the_report_is_what_eval_and_generate_measure(trained):
    folder, result, stages = trained
    report = result.head.speed_up
    scores = blockzoo.evaluate(folder, HELD_OUT, generate=True, batch_size=1, max_new_tokens=24)
    assert (report.answers, report.same_answers, report.exact_match) == (3, 3, scores.exact_match) == (3, 3, 2 / 3)
    assert report.tokens_per_pass == pytest.approx(scores.tokens_per_pass) and report.tokens_per_pass > 2.5
    assert 2 <= report.best_drafts <= 4 and [stage[:3] for stage in stages] == ["1/4", "2/4", "3/4", "4/4"]
    assert f"--spec-type draft-dspark --spec-draft-n-max {report.best_drafts}" in result.head.commands["llama.cpp"]
    card = card_of(folder)[1]
    assert all(line in card for line in report.describe()) and f"{result.eval_loss:.3f}" in card


def test_the_head_is_used_unless_decoding_is_plain(trained):
    folder = trained[0]
    plain = blockzoo.generate(folder, "Tea?", schedule="plain")
    for model in (folder, blockzoo.load(folder)):
        answer = blockzoo.generate(model, "Tea?")
        assert answer.token_ids == plain.token_ids and answer.forwards < plain.forwards / 2
    assert plain.forwards == len(plain.token_ids) - 1


def test_an_upload_holds_the_head_and_neither_text_nor_paths(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "repository")
    (folder / "draft/.gitignore").unlink()  # the Hub reads only the outermost
    subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
    names = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=folder, text=True).split()
    assert {name for name in names if "/" in name} == {
        "draft/README.md",
        "draft/config.json",
        "draft/model.safetensors",
    }
    content = b"".join((folder / name).read_bytes() for name in names)
    assert str(trained[0].parent).encode() not in content and b"Green tea" not in content


def test_it_resumes_in_every_stage(llama, trained, tmp_path):
    def stop(stage, done, total, status):
        if (stage[0], done) in stops:
            stops.remove((stage[0], done))
            raise InterruptedError

    stops = [("1", 30), ("2", 0), ("3", 20), ("4", 1)]
    for _ in range(4):
        with pytest.raises(BlockzooError, match="run the same command again"):
            run(llama, tmp_path / "out", on_progress=stop)
    steps = []
    result = run(llama, tmp_path / "out", on_step=lambda *step: steps.append(step))
    assert not steps and result.head.speed_up.tokens_per_pass == trained[1].head.speed_up.tokens_per_pass
    for part in (".", "draft"):
        np.testing.assert_equal(tiny.read_tensors(tmp_path / "out" / part), tiny.read_tensors(trained[0] / part))


def test_a_longer_fine_tune_gets_a_new_head_and_keeps_the_old(llama, trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "out")
    result = run(llama, folder, max_steps=82, head_steps=2)
    np.testing.assert_equal(tiny.read_tensors(folder / "draft-old-1"), tiny.read_tensors(trained[0] / "draft"))
    assert len(result.head.metrics) == 2 and card_of(folder)[1].count("## Draft head") == 1
    assert not (folder / "edited").exists()


def test_with_lora_the_head_learns_the_merged_models_own_answers_but_not_the_held_out(llama, cli, tmp_path):
    rows = [{"question": f"Table {number}?", "answer": "Yes"} for number in range(5)]
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    flags = TUNING | HEAD | {"max_steps": 2, "head_steps": 2, "lora_rank": 2, "with_head": "dflash2", "json": True}
    flags["draft_vocab"] = 50
    result = cli("train", model=llama, data=data, columns="prompt=question,completion=answer", output_dir=out, **flags)
    assert [record.get("stage") for record in result.records] == [None, None, "head", "head", "report"]
    assert result.records[-1]["answers"] == 1 and (out / "adapter/adapter_config.json").exists()
    answered = [json.loads(line) for line in (out / "draft/answers.jsonl").read_text().splitlines()]
    own = blockzoo.generate(out, [row["prompt"] for row in answered], raw=True, max_new_tokens=24, schedule="plain")
    assert len(answered) == 4 and [row["completion"] for row in answered] == [answer.text for answer in own]
    again = cli("train", config=out / "train_config.yaml")
    assert again.status == 0 and again.err.count("finished already") == 2 and "blockzoo serve" in again.out
    assert "vllm serve" not in again.out and "llama-server" not in again.out  # they need all of DFlash 2's tokens
    whole = serving_commands("llama", "a", "b", "dflash2", 3, drafts_all_tokens=True)
    assert "--spec-type draft-dflash " in whole["llama.cpp"]
    assert tiny.read_json(out / "draft/config.json")["draft_vocab_size"] == 50


def test_a_head_can_be_added_to_a_finished_run_that_has_no_merged_export(llama, tmp_path, caplog):
    rows, out = [*ROWS, {"text": "Once upon a time."}], tmp_path / "out"
    tuning = TUNING | {"max_steps": 2, "lora_rank": 2, "eval_data": [*ROWS, tiny.chat("Tea?", "Long. " * 9)]}
    blockzoo.train(llama, rows, out, no_merge=True, **tuning)
    report = blockzoo.train(llama, rows, out, **tuning | HEAD | {"head_steps": 2}).head.speed_up
    assert "0 of 2 that are short enough" in report.describe()[0] and (out / "model.safetensors").exists()
    assert len(tiny.read_rows(out / "draft/answers.jsonl")) == len(ROWS)
    with pytest.raises(BlockzooError, match="draft to train a new head"):
        blockzoo.train(llama, rows, out, **tuning | HEAD | {"head_steps": 2, "with_head": "dflash"})
    blockzoo.train(llama, rows, out, **tuning | {"max_steps": 3})
    assert "is for the earlier weights" in caplog.text


def test_prompts_that_leave_no_room_are_refused_at_once(llama, tmp_path):
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Tea? " * 60}])
    with pytest.raises(BlockzooError, match="No prompt of --head-data"):
        run(llama, tmp_path / "out", head_data=prompts)


def test_plain_text_is_learned_as_it_is(llama, tmp_path):
    (book := tmp_path / "book.txt").write_text("Once upon a time there was a teapot. " * 9)
    result = blockzoo.train(
        llama, book, tmp_path / "out", **TUNING | HEAD | {"max_steps": 1, "head_steps": 1, "max_length": 48}
    )
    assert result.head.speed_up.exact_match is None and not (tmp_path / "out/draft/answers.jsonl").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"objective": "block_diffusion"}, "makes a block-diffusion model"),
        ({"objective": "block_draft", "row_length": None}, "makes a DSpark head"),
        ({"lora_rank": 2, "no_merge": True}, "merged weights"),
        ({"head_data": "missing.jsonl"}, "no data file"),
        ({"head_epochs": 2}, "Give one"),
        ({"with_head": None}, "is for the head of --with-head"),
        ({"streaming": True}, "no stream"),
    ],
)
def test_mistakes_show_before_anything_is_written(llama, changes, cause, tmp_path):
    with pytest.raises(BlockzooError, match=cause):
        run(llama, tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


def test_engines_that_take_no_head_are_named_first_and_get_no_command(checkpoint, tmp_path, caplog):
    with pytest.raises(BlockzooError, match="no data file"):
        run(checkpoint("gemma3"), tmp_path / "out", head_data="missing.jsonl")
    assert "runs without its head in vLLM and SGLang" in caplog.text
    assert list(serving_commands("qwen2", "a", "b", "dspark", 3, drafts_all_tokens=True)) == ["vLLM", "llama.cpp"]
    assert list(serving_commands("llama", "a", "b", "dflash", 3, drafts_all_tokens=False)) == ["vLLM"]


def test_a_notebook_gets_a_bar(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    blockzoo.train(llama, ROWS, tmp_path / "out", **TUNING | {"max_steps": 2})
    assert "Training: 100%" in capsys.readouterr().err
