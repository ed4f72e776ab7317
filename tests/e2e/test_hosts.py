"""Real processes on this machine's loopback address."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import tiny
from runs import flip_a_bit, largest_file, logged

import blockzoo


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
    options |= {"model": llama, "data": chats, "eval_data": chats, "save_every": 1}
    leader, follower = on_two_hosts("train", **options, output_dir=tmp_path / "two", max_steps=2, json=True)
    assert (leader[2], follower[2]) == (0, 0), leader[1] + follower[1]
    assert [json.loads(line) for line in leader[0].splitlines()] == tiny.read_rows(tmp_path / "two/metrics.jsonl")
    assert follower[0] == ""
    exported = blockzoo.evaluate(tmp_path / "two", chats).loss
    assert exported == pytest.approx(tiny.read_rows(tmp_path / "two/metrics.jsonl")[-1]["eval_loss"], abs=1e-4)

    damaged = shutil.copytree(tmp_path / "two", tmp_path / "damaged")
    flip_a_bit(largest_file(damaged / "state/2"))
    leader, follower = on_two_hosts("train", **options, output_dir=damaged, max_steps=2)
    assert (leader[2], follower[2]) == (0, 0) and "Falling back" in leader[1], leader[1] + follower[1]
    assert logged(damaged) == logged(tmp_path / "two")
    tiny.assert_same_tensors(tiny.read_tensors(damaged), tiny.read_tensors(tmp_path / "two"))

    two, one = (blockzoo.train(**options, output_dir=tmp_path / name, max_steps=3) for name in ("two", "one"))
    for key in ("loss", "grad_norm", "num_tokens"):
        assert [line[key] for line in two.metrics] == pytest.approx([line[key] for line in one.metrics], abs=1e-4)
    assert two.eval_loss == pytest.approx(one.eval_loss, abs=1e-4)


def test_a_refusal_on_the_leader_stops_both(llama, chats, tmp_path):
    leader, follower = on_two_hosts("train", model=llama, data=chats, output_dir=tmp_path)  # it holds the chats
    assert (leader[2], follower[2]) == (2, 2)
    assert "holds files" in leader[1] and "Process 0 stopped" in follower[1]


def test_hosts_agree_on_a_draft_plan_and_the_leader_writes_the_answers(chats, tmp_path):
    base = tiny.write(tmp_path / "base", "llama", intermediate_size=8192)  # so large that its passes are timed
    joint = tiny.edited(base, tmp_path / "joint", self_draft={"format": 1, "slots": 3, "mask_token_id": tiny.MASK})
    options = {"generate": True, "max_new_tokens": 12, "batch_size": 1}
    leader, follower = on_two_hosts("eval", model=joint, data=chats, output=tmp_path / "two.jsonl", **options)
    assert (leader[2], follower[2]) == (0, 0), leader[1] + follower[1]
    blockzoo.evaluate(joint, chats, schedule="plain", output=tmp_path / "one.jsonl", **options)
    assert tiny.read_rows(tmp_path / "two.jsonl") == tiny.read_rows(tmp_path / "one.jsonl")


def test_only_the_leader_asks_for_rewards(llama, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "leaders_reward.py").write_text(
        "import jax\n"
        "def first(completion_ids, **_):\n"
        "    assert jax.process_index() == 0\n"
        "    return [ids[0] / 7 for ids in completion_ids]\n"
    )
    options = {"objective": "grpo", "reward": "leaders_reward:first", "group_size": 2, "max_new_tokens": 4}
    options |= {"model": llama, "data": chats, "batch_size": 2, "max_steps": 2}
    leader, follower = on_two_hosts("train", **options, output_dir=tmp_path / "two")
    assert (leader[2], follower[2]) == (0, 0), leader[1] + follower[1]
    one = blockzoo.train(**options, output_dir=tmp_path / "one").metrics
    for key in ("reward", "grad_norm"):
        assert [line[key] for line in logged(tmp_path / "two")] == pytest.approx([line[key] for line in one], rel=1e-4)
