"""A stopped run opens whole, whatever has become of its data or of the rules that read it."""

import shutil

import pytest
import tiny
from runs import OPTIONS, assert_same_run, files_in, logged, stopped

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints import diffusion
from blockzoo.training.step.trainer import StepProgram


@pytest.fixture(scope="module")
def at_step_3(llama, tmp_path_factory):
    return stopped(llama, tiny.CHATS, tmp_path_factory.mktemp("stopped"), at=3, **OPTIONS)


@pytest.fixture
def run(at_step_3, tmp_path):
    return shutil.copytree(at_step_3, tmp_path / "run")


def test_an_export_reads_no_data_and_compiles_no_step(llama, run, cli, monkeypatch):
    monkeypatch.delattr(StepProgram, "compile")
    result = cli("train", model=llama, data="gone.jsonl", output_dir=run, export_only=True, **OPTIONS)
    assert result.status == 0 and "Trained 3 steps" in result.out
    assert blockzoo.load(run).diffusion.mask_token_id == tiny.MASK


def test_a_damaged_log_does_not_stop_an_export(llama, run, cli):
    first, _, third = (log := run / "metrics.jsonl").read_text().splitlines()
    log.write_text(torn := f"{first}\n{{torn\n{third}\n")
    result = cli("train", model=llama, data="gone.jsonl", output_dir=run, export_only=True, **OPTIONS)
    assert result.status == 0 and "damaged at line 2" in result.err
    assert (run / "model.safetensors").exists() and log.read_text() == torn


def test_a_refusal_names_the_cause_and_the_flag(llama, checkpoint, run):
    before, accept = files_in(run), {"accept_changed_data": True}
    for model, data, change, message in [
        (llama, tiny.CHATS[1:], {}, r"4 examples then, 3 now.*The data has changed.*--accept-changed-data"),
        (llama, [{"what": "?"}], {}, r"row 1.*step 3 is kept.*--export-only.*--accept-changed-data"),
        (llama, tiny.CHATS[1:], accept | {"seed": 1}, "--seed was 0"),
        (checkpoint("qwen2"), tiny.CHATS[1:], accept, "the model differs"),
    ]:
        with pytest.raises(BlockzooError, match=message):
            blockzoo.train(model, data, run, **OPTIONS | change)
    assert files_in(run) == before


def test_weights_moments_and_schedule_go_on(llama, run, tmp_path):
    """The data is said to differ and does not, so the run must end as any other."""
    blockzoo.train(llama, tiny.CHATS, same := shutil.copytree(run, tmp_path / "same"), **OPTIONS)
    record = tiny.read_json(run / "state/run.json")
    tiny.edit_json(run / "state/run.json", digests=record["digests"] | {"data": "other"})
    stopped(llama, tiny.CHATS, run, at=5, accept_changed_data=True, **OPTIONS)
    blockzoo.train(llama, tiny.CHATS, run, **OPTIONS)
    assert_same_run(run, same)


def test_a_run_keeps_its_length_if_the_data_shrinks(llama, tmp_path):
    options = OPTIONS | {"max_steps": None, "epochs": 1}
    rows = [tiny.chat("?", letter * 30) for letter in "abcdefg"]
    stopped(llama, rows, tmp_path, at=3, eval_data=rows[:1], **options)
    before, fewer = logged(tmp_path), {"data": [tiny.chat("?", "No.")], "eval_data": rows[1:3]}
    with pytest.raises(BlockzooError, match=r"held-out data differs \(1 examples then, 2 now\); a row had"):
        blockzoo.train(llama, output_dir=tmp_path, **fewer, **options)
    stopped(llama, folder=tmp_path, at=5, accept_changed_data=True, **fewer, **options)
    result = blockzoo.train(llama, output_dir=tmp_path, **fewer, **options)
    assert logged(tmp_path)[:3] == before and len(result.metrics) == 7
    tokens = len(tiny.encoded_chat(fewer["data"][0])[0])
    assert result.metrics[-1]["num_tokens"] == before[-1]["num_tokens"] + 4 * tokens
    assert result.metrics[-1]["learning_rate"] == pytest.approx(0.001)
    assert result.initial_eval_loss is None and result.eval_loss


def test_a_run_keeps_its_mask_token_when_another_would_be_picked(llama, run, tmp_path, monkeypatch):
    assert tiny.read_json(run / "state/run.json")["mask_token"] == {"id": tiny.MASK, "fresh": False}
    blockzoo.train(llama, tiny.CHATS, same := shutil.copytree(run, tmp_path / "same"), **OPTIONS)
    monkeypatch.setattr(diffusion, "pick_mask_token", lambda _: (tiny.VOCAB, True, "a new row"))
    blockzoo.train(llama, tiny.CHATS, run, **OPTIONS)
    assert_same_run(run, same)
    assert tiny.read_json(run / "config.json") == tiny.read_json(same / "config.json")


def test_a_released_run_keeps_the_row_that_is_now_an_added_token(llama, tmp_path, caplog):
    """The release knew only tokenizer.json, and recorded no mask token."""
    model, spare = tiny.edited(llama, tmp_path / "model"), tiny.byte_tokenizer().get_vocab_size()
    tiny.edit_json(model / "tokenizer_config.json", without=["mask_token"])
    run = stopped(model, tiny.CHATS, tmp_path / "run", at=3, **OPTIONS)
    blockzoo.train(model, tiny.CHATS, same := shutil.copytree(run, tmp_path / "same"), **OPTIONS)
    tiny.edit_json(run / "state/run.json", without=["mask_token", "encoding_version"])
    tiny.edit_json(model / "tokenizer_config.json", added_tokens_decoder={spare: {"content": "<cup>"}})
    assert blockzoo.to_block_diffusion(blockzoo.load(model)).diffusion.mask_token_id == spare + 1
    assert "can never write" not in caplog.text
    blockzoo.train(model, tiny.CHATS, run, **OPTIONS)
    assert "'<cup>', so the model can never write" in caplog.text
    assert_same_run(run, same)
    assert blockzoo.load(run).diffusion.mask_token_id == spare
