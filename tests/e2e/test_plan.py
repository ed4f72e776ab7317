import json
import subprocess
import sys

import pytest
import tiny

from blockzoo.training.plan import _RUNTIME_BYTES


def test_plan_counts_the_state_by_its_shardings(llama, tmp_path, cli):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    flags = {"model": tmp_path, "objective": "block_diffusion", "device_memory": "1KB", "json": True}
    (alone,) = cli("plan", **flags).records
    assert (alone["weight_bytes"], alone["optimizer_bytes"]) == (4 * alone["parameters"], 8 * alone["parameters"] + 4)
    assert alone["bytes_per_device"] - _RUNTIME_BYTES > 16 * alone["parameters"] and alone["fits"] is False

    (wider,) = cli("plan", accelerator=True, **flags).records
    assert wider["micro_batch_size"] > alone["micro_batch_size"] and wider["working_bytes"] > alone["working_bytes"]

    flags |= {"mesh": "fsdp=4,tensor=2", "offload_optimizer": True, "device_memory": 1, "accelerator": True}
    split = json.loads(subprocess.check_output([sys.executable, "-m", "blockzoo", "plan", *tiny.as_flags(flags)]))
    assert (split["devices"], split["fits"]) == (8, True)
    assert split["optimizer_bytes"] == 2 * 4 * tiny.VOCAB * 32 // 8  # the moments of the largest tensor, the embedding
    assert split["host_bytes"] == 2 * split["weight_bytes"] + 4 == pytest.approx(alone["optimizer_bytes"] / 8, rel=0.05)
    assert split["working_bytes"] < wider["working_bytes"]
