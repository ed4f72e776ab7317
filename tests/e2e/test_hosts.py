"""Real processes on this machine's loopback address."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo.training.device_batch import balanced_order


def on_two_hosts(command, **flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags |= {"coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "num_processes": 2}
    words = [sys.executable, "-m", "blockzoo", command, *tiny.as_flags(flags)]
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [subprocess.Popen([*words, f"--process-id={number}"], text=True, **options) for number in (0, 1)]
    try:
        return [(*process.communicate(timeout=240), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_two_processes_give_the_same_as_one_and_one_can_resume_their_run(llama, chats, tmp_path):
    options = {"objective": "block_diffusion", "batch_size": 4, "warmup_steps": 9, "learning_rate": 0.01}
    options |= {"model": llama, "data": chats, "eval_data": chats}
    leader, follower = on_two_hosts("train", **options, output_dir=tmp_path / "two", max_steps=2, json=True)
    assert (leader[2], follower[2]) == (0, 0), leader[1] + follower[1]
    assert [json.loads(line) for line in leader[0].splitlines()] == tiny.read_rows(tmp_path / "two/metrics.jsonl")
    assert follower[0] == ""
    exported = blockzoo.evaluate(tmp_path / "two", chats).loss
    assert exported == pytest.approx(tiny.read_rows(tmp_path / "two/metrics.jsonl")[-1]["eval_loss"], abs=1e-4)

    two, one = (blockzoo.train(**options, output_dir=tmp_path / name, max_steps=3) for name in ("two", "one"))
    for key in ("loss", "grad_norm", "num_tokens"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], abs=1e-4)
    assert two.eval_loss == pytest.approx(one.eval_loss, abs=1e-4)


def test_a_refusal_on_the_leader_stops_both(llama, chats, tmp_path):
    leader, follower = on_two_hosts("train", model=llama, data=chats, output_dir=tmp_path)  # it holds the chats
    assert (leader[2], follower[2]) == (2, 2)
    assert "holds files" in leader[1] and "Process 0 stopped" in follower[1]


def test_a_host_builds_only_its_own_rows(llama):
    from blockzoo.options.data import BATCH_GROUPS
    from blockzoo.options.keywords import Keywords
    from blockzoo.training.batching import open_loader

    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    loader = open_loader(model.origin, tiny.CHATS, Keywords({"batch_size": 4}, *BATCH_GROUPS))
    (whole, tokens), (own, own_tokens) = next(loader.batches()), next(loader.batches(own_rows={2, 3}))
    assert tokens == own_tokens and not own["validity_mask"][:2].any()
    assert all(np.array_equal(whole[name][2:], own[name][2:]) for name in whole)


@pytest.mark.parametrize(("length", "devices"), [(64, 4), (70, 2), (4096, 4), (5000, 8)])
def test_the_context_order_balances_causal_work(length, devices):
    order = balanced_order(length, devices)
    assert sorted(order) == list(range(len(order))) and len(order) >= length
    assert len(set(order.reshape(devices, -1).sum(axis=1))) == 1  # a slot's work is its index


def test_plan_counts_the_state_by_its_shardings(llama, tmp_path, cli):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    flags = {"model": tmp_path, "objective": "block_diffusion", "device_memory": "1KB", "json": True}
    (alone,) = cli("plan", **flags).records
    assert (alone["weight_bytes"], alone["optimizer_bytes"]) == (4 * alone["parameters"], 8 * alone["parameters"] + 4)
    assert alone["bytes_per_device"] > 16 * alone["parameters"] and alone["fits"] is False

    flags |= {"mesh": "fsdp=4,tensor=2", "offload_optimizer": True, "device_memory": 1}
    split = json.loads(subprocess.check_output([sys.executable, "-m", "blockzoo", "plan", *tiny.as_flags(flags)]))
    assert (split["devices"], split["optimizer_bytes"], split["fits"]) == (8, 0, True)
    assert split["host_bytes"] == 2 * split["weight_bytes"] + 4 == pytest.approx(alone["optimizer_bytes"] / 8, rel=0.05)
    assert split["working_bytes"] < alone["working_bytes"]
