"""A damaged checkpoint is never trusted, and costs only the steps since the one before."""

import os
import shutil
import subprocess
import sys

import pytest
import tiny
from runs import OPTIONS, assert_same_run, files_in, flip_a_bit, largest_file, saved_steps, stopped

import blockzoo
from blockzoo import BlockzooError

BY_EPOCHS = OPTIONS | {"max_steps": None, "epochs": 1, "batch_size": 2, "save_every": 1}  # its last batch is short


def test_a_finished_run_with_a_damaged_last_step_is_exported_and_finished_again(llama, tmp_path, caplog):
    whole = stopped(llama, tiny.CHATS, tmp_path / "whole", at=8, **OPTIONS)
    blockzoo.train(llama, None, whole, export_only=True, **OPTIONS)
    at_step_8 = tiny.read_tensors(whole)
    blockzoo.train(llama, tiny.CHATS, whole, **OPTIONS)
    out = shutil.copytree(whole, tmp_path / "out")
    flip_a_bit(largest_file(out / "state/9"))

    before = files_in(out)
    with pytest.raises(BlockzooError, match=r"export of step 9.*is of step 8.*train the lost steps.*remove the export"):
        blockzoo.train(llama, None, out, export_only=True, **OPTIONS)
    assert files_in(out) == before

    (out / "model.safetensors").unlink()
    before = [files_in(out / "state" / step) for step in saved_steps(out)]
    for _ in range(2):  # the second replaces an export that is no newer
        assert len(blockzoo.train(llama, None, out, export_only=True, **OPTIONS).metrics) == 8
    assert "does not match its checksum" in caplog.text and "now that of step 8" in caplog.text
    tiny.assert_same_tensors(tiny.read_tensors(out), at_step_8)
    assert [files_in(out / "state" / step) for step in saved_steps(out)] == before

    blockzoo.train(llama, tiny.CHATS, out, **OPTIONS)
    assert_same_run(out, whole)
    assert saved_steps(out) == ["6", "8", "9"]

    for step in saved_steps(out):
        (out / "state" / step / "checksums.json").unlink()
    before = files_in(out)
    with pytest.raises(BlockzooError, match="Every checkpoint"):
        blockzoo.train(llama, tiny.CHATS, out, **OPTIONS | {"max_steps": 12})
    assert files_in(out) == before


def test_lost_steps_keep_their_rates_and_batches_when_the_run_is_extended(llama, tmp_path):
    rows = [tiny.chat("?", letter * 30) for letter in "abcdefg"]
    assert len(blockzoo.train(llama, rows, tmp_path / "whole", **BY_EPOCHS).metrics) == 4
    out = shutil.copytree(tmp_path / "whole", tmp_path / "out")
    flip_a_bit(largest_file(out / "state/4"))
    for folder in (out, tmp_path / "whole"):
        blockzoo.train(llama, rows, folder, **BY_EPOCHS | {"epochs": 2})
    assert_same_run(out, tmp_path / "whole")


def test_a_save_that_fails_prints_one_message(llama, chats, tmp_path):
    flags = tiny.as_flags({"model": llama, "data": chats, "output_dir": tmp_path / "out"} | OPTIONS)
    limited = ["sh", "-c", 'ulimit -f 16 && exec "$@"', "sh", sys.executable, "-m", "blockzoo", "train", *flags]
    own_cache = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}  # the limit tears its entries
    result = subprocess.run(limited, env=own_cache, capture_output=True, text=True, timeout=240)
    *notes, last = result.stderr.splitlines()
    assert result.returncode == 2 and all(note.startswith(("The mask", "Training on")) for note in notes), result.stderr
    assert last.startswith("Error: The run in") and "(File too large). Nothing was saved yet" in last
    assert not saved_steps(tmp_path / "out")
