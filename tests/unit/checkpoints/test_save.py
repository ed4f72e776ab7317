import shutil

import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints import shards
from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.weight_reader import WeightReader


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


def test_a_failed_export_leaves_nothing_and_harms_nothing(llama, tmp_path):
    model = blockzoo.load(llama)
    blockzoo.save(model, tmp_path / "old")
    model.model.norm.weight[...] *= 1e6
    for name in ("old", "new"):
        with pytest.raises(BlockzooError, match="too large for float16"):
            blockzoo.save(model, tmp_path / name, dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "old"), tiny.read_tensors(llama))


def test_named_templates_are_exported_and_replaced(llama, tmp_path):
    def exported(*names):
        source = shutil.copytree(llama, tmp_path / f"with-{len(names)}")
        (source / templates.name).mkdir()
        for name in names:
            (source / templates.name / f"{name}.jinja").write_text(f"{name} of {len(names)}")
        blockzoo.save(blockzoo.load(source), templates.parent)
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
