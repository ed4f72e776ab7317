"""What a run's folder gives away, what its export replaces, and what a run says and shows before it starts."""

import subprocess

import pytest
import tiny

import blockzoo

RUN = {"max_steps": 1, "batch_size": 1}
DFLASH = {"objective": "block_draft", "head_type": "dflash"}


def published(folder):
    subprocess.run(["git", "init", "--quiet", folder], check=True)
    listed = subprocess.check_output(["git", "-C", folder, "ls-files", "--others", "--exclude-standard"], text=True)
    return set(listed.splitlines())


@pytest.mark.parametrize(
    "options", [{"objective": "block_diffusion", "lora_rank": 2}, DFLASH | {"regenerate": True, "max_new_tokens": 9}]
)
def test_publishing_gives_the_model_and_no_path_or_text(llama, tmp_path, options):
    base, run = tiny.edited(llama, tmp_path / "base", _name_or_path=str(tmp_path)), tmp_path / "run"
    tiny.edit_json(base / "tokenizer_config.json", tokenizer_file=str(base / "tokenizer.json"))
    blockzoo.train(base, tiny.CHATS, run, **RUN, **options)
    manifest = tiny.read_json(run / "blockzoo_export.json")
    assert published(run) == {*manifest["files"], "blockzoo_export.json", ".gitignore"}
    for folder in (run, *run.glob("adapter")):
        contents = b"".join((folder / name).read_bytes() for name in published(folder))
        assert str(tmp_path).encode() not in contents and b"Tea?" not in contents


def test_a_longer_run_keeps_the_users_edits(llama, tmp_path, caplog):
    blockzoo.train(llama, tiny.CHATS, run := tmp_path / "run", **RUN)
    (run / "README.md").write_text("Mine.")
    (run / "LICENSE").write_text("Mine too.")
    with (run / ".gitignore").open("a") as rules:
        rules.write("!/loss.png\n")
    blockzoo.train(llama, tiny.CHATS, run, **RUN | {"max_steps": 2, "dtype": "bfloat16"})
    assert [(file.name, file.read_text()) for file in run.glob("edited/*/*")] == [("README.md", "Mine.")]
    assert "README.md may have been edited" in caplog.text and {"loss.png", "LICENSE"} < published(run)


def test_a_head_has_the_type_of_its_base(llama, tmp_path):
    blockzoo.save(blockzoo.load(llama), base := tmp_path / "base", dtype="bfloat16")
    blockzoo.train(base, tiny.CHATS, head := tmp_path / "head", **RUN, **DFLASH)
    assert {x.dtype.name for x in tiny.read_tensors(head).values()} == {"bfloat16"}
    assert tiny.read_json(head / "config.json")["torch_dtype"] == "bfloat16"


def test_noise_that_is_not_applied_is_named(llama, tmp_path, caplog):
    base = tiny.edited(llama, tmp_path / "base", attention_dropout=0.1, router_jitter_noise=0.01, resid_pdrop=0.0)
    blockzoo.train(base, tiny.CHATS, tmp_path / "run", **RUN)
    assert "asks for attention_dropout 0.1 and router_jitter_noise 0.01." in caplog.text


@pytest.mark.parametrize("row", [{"prompt": "", "completion": "Yes."}, {"instruction": " ", "output": "Yes."}])
def test_an_empty_prompt_is_counted(llama, cli, tmp_path, row):
    result = cli("data", model=llama, data=tiny.write_rows(tmp_path / "rows.jsonl", [row] * 3))
    assert "3 of 3 rows have an empty prompt" in result.err


def test_data_takes_the_flags_of_train_and_shows_a_joint_models_text(llama, chats, cli, tmp_path):
    flags = {"objective": "joint", "draft_slots": 7, "learning_rate": 1e-4, "output_dir": tmp_path / "run", **RUN}
    result = cli("data", model=llama, data=chats, **flags)
    assert result.status == 0 and "⟦Hello!<end>⟧" in result.out and "░" not in result.out
    assert not (tmp_path / "run").exists()
