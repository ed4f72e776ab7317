from dataclasses import replace

import jax
import psutil
import pytest
import tiny
from steps import step_program

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.ops.backend import PORTABLE, choose_backend
from blockzoo.training.step import memory


def test_running_out_of_memory_says_what_to_lower(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_host_memory", lambda **_: 1)
    with pytest.raises(BlockzooError, match=r"out of memory.*--micro-batch-size"):
        blockzoo.train(llama, tiny.CHATS, tmp_path / "out", batch_size=1)
    with pytest.raises(BlockzooError, match="--micro-batch-size"), memory.explaining_memory_errors():
        jax.numpy.zeros((2**25, 2**25)).block_until_ready()


def test_remat_lowers_the_memory_that_the_compiler_asks_for(llama, tmp_path):
    deep = tiny.edited(llama, tmp_path / "deep", num_hidden_layers=6)

    def working_bytes(remat):
        model = CheckpointMetadata.read(deep).build(replace(choose_backend(), remat=remat))
        return step_program(model, (1, 256)).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(True) < working_bytes(False) / 2


def test_the_kv_caches_default_budget_keeps_to_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("blockzoo.ops.host_memory.CONTAINER_LIMIT", limit := tmp_path / "memory.max")
    limit.write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    assert 0 < PORTABLE.free_memory() < 2 * 10**8
    limit.write_text("max\n")
    assert PORTABLE.free_memory() > 2 * 10**8
