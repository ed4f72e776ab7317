import shutil

import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.reader import WeightReader


def test_a_transposed_view_is_written_rightly(tmp_path):
    view = np.arange(6, dtype="f").reshape(2, 3).T
    shards.write_tensors({"x": view}, tmp_path)
    assert np.array_equal(tiny.read_tensors(tmp_path)["x"], view)


def test_other_files_are_never_replaced(llama, tmp_path, cli):
    theirs = shutil.copytree(llama, tmp_path / "theirs")
    assert "no part of a blockzoo export" in cli("convert", model=llama, output_dir=theirs).err
    assert "the model itself" in cli("convert", model=theirs, output_dir=theirs).err
    assert "not a writable folder" in cli("convert", model=llama, output_dir=theirs / "config.json/x").err
    assert {file.name: file.read_bytes() for file in theirs.iterdir()} == {
        f.name: f.read_bytes() for f in llama.iterdir()
    }


def test_only_the_same_models_untouched_export_is_replaced(llama, checkpoint, tmp_path, cli):
    def refusal(model, **flags):
        before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
        result = cli("convert", model=model, output_dir=out, **flags)
        assert result.status == 0 or all(file.read_bytes() == content for file, content in before.items())
        return result.status and result.err

    out, other = tmp_path / "out", checkpoint("qwen2")
    assert not refusal(llama) and not refusal(llama, dtype="bfloat16", block_size=4)
    assert "another model" in refusal(other) and "--overwrite" in refusal(other)
    tensors = tiny.read_tensors(llama)
    tensors["model.embed_tokens.weight"][-1, -1] += 1
    assert refusal(tiny.edited(llama, tmp_path / "row", tensors)) and refusal(
        tiny.edited(llama, tmp_path / "eps", rms_norm_eps=0.1)
    )
    (out / "README.md").write_text("Mine.")
    assert "changed since: README.md" in refusal(llama)
    assert not refusal(other, overwrite=True) and not refusal(other)
    (out / "blockzoo_export.json").unlink()  # as in an earlier release's export
    assert "may be of another model" in refusal(other)


def test_save_replaces_other_weights_only_if_told_to(llama, tmp_path):
    model, out = blockzoo.load(llama), tmp_path / "out"
    blockzoo.save(model, out)
    blockzoo.save(model, out, dtype="bfloat16")
    model.model.norm.weight[...] *= 1 + 1e-6
    with pytest.raises(BlockzooError, match=r"another model.*overwrite=True"):
        blockzoo.save(model, out)
    blockzoo.save(model, out, overwrite=True)
    assert np.array_equal(tiny.read_tensors(out)["model.norm.weight"], model.model.norm.weight[...])


def test_equal_weights_give_equal_files(tmp_path):
    def written():
        shards.write_tensors({"x": np.ones(3, "f"), "y": np.ones(2, "f")}, tmp_path)
        return (tmp_path / shards.SINGLE).read_bytes()

    assert len({written() for _ in range(20)}) == 1 and shards.written_by_blockzoo(tmp_path / shards.SINGLE)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json"])
def test_an_export_holds_the_template_in_use_and_no_other(llama, tmp_path, name):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / name).write_text("In use." if name.endswith("jinja") else '{"chat_template": "In use."}')
    blockzoo.save(blockzoo.load(source), out := tmp_path / "out")
    assert [(file.name, file.read_text()) for file in out.glob("chat_template*")] == [
        ("chat_template.jinja", "In use.")
    ]
    assert "chat_template" not in tiny.read_json(out / "tokenizer_config.json")


def test_a_tied_checkpoint_may_lack_the_prefix(checkpoint, tmp_path, cli):
    tensors = tiny.read_tensors(source := checkpoint("llama-tied-biased"))
    bare = tiny.edited(source, tmp_path / "bare", {name.removeprefix("model."): x for name, x in tensors.items()})
    assert cli("convert", model=bare, output_dir=tmp_path / "out").status == 0
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "out"), tensors)


def test_a_failed_export_leaves_nothing_and_harms_nothing(llama, tmp_path):
    model = blockzoo.load(llama)
    blockzoo.save(model, tmp_path / "old")
    model.model.norm.weight[...] *= 1e6
    for name in ("old", "new"):
        with pytest.raises(BlockzooError, match="too large for float16"):
            blockzoo.save(model, tmp_path / name, dtype="float16", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "old"), tiny.read_tensors(llama))


def test_named_templates_are_exported_and_replaced(llama, tmp_path):
    def exported(*names):
        source = shutil.copytree(llama, tmp_path / f"with-{len(names)}")
        (source / templates.name).mkdir()
        for name in names:
            (source / templates.name / f"{name}.jinja").write_text(f"{name} of {len(names)}")
        blockzoo.save(blockzoo.load(source), templates.parent, overwrite=True)
        return {file.name: file.read_text() for file in templates.glob("*")}

    templates = tmp_path / "out/additional_chat_templates"
    assert exported("rag", "tool_use") == {"rag.jinja": "rag of 2", "tool_use.jinja": "tool_use of 2"}
    (templates / "notes.txt").touch()
    with pytest.raises(BlockzooError, match=r"no part of a blockzoo export: additional_chat_templates/notes\.txt"):
        blockzoo.save(blockzoo.load(llama), templates.parent)
    (templates / "notes.txt").unlink()
    assert exported("rag") == {"rag.jinja": "rag of 1"}
    assert exported() == {} and not templates.exists()


def test_named_templates_follow_their_tokenizer_through_two_exports(llama, tmp_path):
    name, donor = "additional_chat_templates/tool_use.jinja", shutil.copytree(llama, tmp_path / "donor")
    (donor / name).parent.mkdir()
    (donor / name).write_text("Tools.")
    model = load_weights(WeightReader(CheckpointMetadata.read(llama).with_tokenizer(donor)), None)
    blockzoo.save(model, tmp_path / "first")
    blockzoo.save(blockzoo.load(tmp_path / "first"), tmp_path / "second")
    assert (tmp_path / "second" / name).read_text() == "Tools."
    assert name not in dict(CheckpointMetadata.read(donor).with_tokenizer(llama).files)
