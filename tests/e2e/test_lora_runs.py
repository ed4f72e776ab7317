"""What a LoRA run leaves in its folder, and its flags."""

import shutil

import pytest
import runs
import tiny

import blockzoo
from blockzoo import BlockzooError

RUN = {"batch_size": 1, "lora_rank": 2}


def test_no_merge_may_change_and_leaves_no_stale_model(llama, tmp_path, caplog):
    base, run = shutil.copytree(llama, tmp_path / "base"), tmp_path / "run"
    blockzoo.train(base, tiny.CHATS, run, max_steps=2, **RUN)
    first = runs.files_in(run / "adapter")
    blockzoo.train(base, tiny.CHATS, run, max_steps=3, no_merge=True, lora_targets="all-linear", **RUN)
    assert {x.name for x in run.glob("[!.]*")} == {"adapter", "state", "metrics.jsonl", "loss.png", "train_config.yaml"}
    assert runs.files_in(run / "adapter") != first
    blockzoo.save(blockzoo.load(run), tmp_path / "unmerged")

    blockzoo.train(base, tiny.CHATS, run, export_only=True, **RUN)
    merged = tiny.read_tensors(run)
    for name, values in tiny.read_tensors(tmp_path / "unmerged").items():
        assert values == pytest.approx(merged[name], abs=1e-6)

    blockzoo.train(base, tiny.CHATS, run, export_only=True, no_merge=True, **RUN)
    runs.flip_a_bit(runs.largest_file(run / "state/3"))
    with pytest.raises(BlockzooError, match=r"holds the export of step 3.*adapter"):
        blockzoo.train(base, tiny.CHATS, run, export_only=True, **RUN)

    assert "has other weights" not in caplog.text
    shutil.rmtree(base)
    tiny.edited(llama, base, merged)
    blockzoo.load(run)
    assert "has other weights" in caplog.text
    tiny.edit_json(run / "adapter/blockzoo_adapter.json", format=4)
    with pytest.raises(BlockzooError, match="Upgrade blockzoo"):
        blockzoo.load(run)


def test_targets_are_all_that_trains_and_are_fixed(llama, chats, tmp_path, cli):
    run, flags = tmp_path / "run", RUN | {"model": llama, "data": chats, "max_steps": 2}
    assert cli("train", "--lora-targets", "v_proj", "q_proj,mlp.up_proj", output_dir=run, **flags).status == 0
    before, after = tiny.read_tensors(llama), tiny.read_tensors(run)
    changed = {name.split(".")[-2] for name in before if (before[name] != after[name]).any()}
    assert sorted(changed) == tiny.read_json(run / "adapter/adapter_config.json")["target_modules"]
    assert changed == {"q_proj", "up_proj", "v_proj"}

    assert cli("train", config=run / "train_config.yaml", export_only=True, no_merge=True).status == 0
    assert not (run / "config.json").exists()
    assert "was mlp.up_proj,q_proj,v_proj and is now not given" in cli("train", output_dir=run, **flags).err
    record = tiny.read_json(run / "state/run.json")
    del record["config"]["lora_targets"]  # as in a run from before the flag
    tiny.edit_json(run / "state/run.json", **record)
    assert "--lora-targets was not given" in cli("train", output_dir=run, lora_targets="q_proj", **flags).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_rank": 2, "lora_targets": "q_proj,vproj"}, "Did you mean 'v_proj'?"),
        ({"lora_rank": 2, "lora_targets": "lm_head"}, "the output matrix"),
        ({"lora_rank": 2, "lora_targets": ","}, "--lora-targets cannot be"),
        ({"lora_targets": "all-linear"}, "Add --lora-rank"),
        ({"no_merge": True}, "Add --lora-rank"),
        ({"objective": "block_draft", "no_merge": True}, "a draft head is none"),
        ({"objective": "block_draft", "head_type": "dflash", "lora_targets": "q_proj"}, "a draft head is none"),
    ],
)
def test_flags_that_cannot_apply_are_refused_before_the_data_is_read(llama, tmp_path, cli, flags, message):
    for command in ("train", "plan"):
        result = cli(command, model=llama, data=tmp_path / "absent.jsonl", output_dir=tmp_path / "run", **flags)
        assert result.status == 2 and message in result.err
    assert not (tmp_path / "run").exists()
