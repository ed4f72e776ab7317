import shutil

import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints import shards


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
