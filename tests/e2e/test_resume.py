"""A night's training is never lost."""

import errno
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest
import tiny
from runs import OPTIONS, assert_same_run, saved_steps

import blockzoo
from blockzoo import BlockzooError
from blockzoo.training.run.folder import RunFolder

# The command, made to kill itself at the n-th call of a function, so that the moment is the same in every run.
KILLED = textwrap.dedent("""
    import gc, os, pkgutil, signal, sys
    gc.set_threshold(100_000)
    from blockzoo.cli import run

    owner, name, pattern, calls = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], sys.argv[3], [int(sys.argv[4])]
    original = getattr(owner, name)

    def counted(*arguments, **keywords):
        calls[0] -= pattern in "".join(str(item) for item in arguments if isinstance(item, str | os.PathLike))
        if not calls[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **keywords)

    setattr(owner, name, counted)
    run(sys.argv[5:])
""")


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    blockzoo.train(llama, tiny.CHATS, out, **OPTIONS)
    return out


def test_a_run_killed_at_several_moments_ends_bit_identical(llama, unbroken, chats, tmp_path):
    out = tmp_path / "out"
    command = ["train", *tiny.as_flags({"model": llama, "data": chats, "output_dir": out} | OPTIONS)]

    def kill_at(*moment):
        assert subprocess.run([sys.executable, "-c", KILLED, *map(str, moment), *command]).returncode == -signal.SIGKILL

    kill_at("blockzoo.training.step.trainer:Trainer", "step", "", 2)
    assert saved_steps(out) == []
    kill_at("orbax.checkpoint._src.path.atomicity", "on_commit_callback", "", 2)
    assert saved_steps(out)[0] == "2" and "tmp" in saved_steps(out)[1]  # in the middle of a save
    kill_at("os", "replace", "config.json", 2)  # the first is the tokenizer's
    assert not (out / "config.json").exists()
    blockzoo.train(llama, chats, out, **OPTIONS)
    assert_same_run(out, unbroken)
    assert saved_steps(out) == ["6", "8", "9"]


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(llama, unbroken, tmp_path, number, stop):
    def on_step(metrics, _):
        if metrics["step"] == 3:
            os.kill(os.getpid(), number)

    with pytest.raises(stop):
        blockzoo.train(llama, tiny.CHATS, tmp_path, on_step=on_step, **OPTIONS)
    assert saved_steps(tmp_path) == ["2", "3"]
    with pytest.raises(BlockzooError, match="cannot be shortened"):
        blockzoo.train(llama, tiny.CHATS, tmp_path, **OPTIONS | {"max_steps": 5})
    blockzoo.train(llama, tiny.CHATS, tmp_path, **OPTIONS | {"save_every": 5})
    assert_same_run(tmp_path, unbroken)


def test_a_failing_listener_saves_first_and_the_checkpoint_can_be_exported(llama, unbroken, tmp_path):
    def closed_pipe(metrics, _):
        if metrics["step"] == 9:
            raise BrokenPipeError

    with pytest.raises(BlockzooError, match="no checkpoint to export"):
        blockzoo.train(llama, tiny.CHATS, tmp_path, export_only=True, **OPTIONS)
    with pytest.raises(BrokenPipeError):
        blockzoo.train(llama, tiny.CHATS, tmp_path, on_step=closed_pipe, **OPTIONS)
    assert not (tmp_path / "config.json").exists()
    blockzoo.train(llama, tiny.CHATS, tmp_path, export_only=True, **OPTIONS | {"max_steps": 50})
    assert_same_run(tmp_path, unbroken)


def test_a_stream_with_large_blocks_resumes(llama, tmp_path):
    for steps in (1, 2):
        options = {"objective": "block_diffusion", "block_size": 32, "batch_size": 1, "max_steps": steps}
        result = blockzoo.train(llama, iter([{"text": "x" * 39}]), tmp_path, **options)
    assert result.metrics[-1]["num_tokens"] == 80


def test_a_full_disk_keeps_the_last_checkpoint(llama, unbroken, tmp_path, monkeypatch):
    from orbax.checkpoint._src.path import atomicity

    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(metrics, _):
        if metrics["step"] == 4:
            monkeypatch.setattr(atomicity, "on_commit_callback", fail)

    with pytest.raises(BlockzooError, match=r"No space left.*step 2 is kept"):
        blockzoo.train(llama, tiny.CHATS, tmp_path, on_step=fill_disk, **OPTIONS)
    assert saved_steps(tmp_path) == ["2"]
    monkeypatch.undo()
    blockzoo.train(llama, tiny.CHATS, tmp_path, **OPTIONS)
    assert_same_run(tmp_path, unbroken)


def test_a_loss_that_is_not_finite_stops_the_run(llama, tmp_path):
    with pytest.raises(BlockzooError, match=r"not finite.*is kept"):
        blockzoo.train(llama, tiny.CHATS, tmp_path, **OPTIONS | {"learning_rate": 1e15, "save_every": 1})
    assert saved_steps(tmp_path) and not (tmp_path / "config.json").exists()
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_finished_run_is_extended_only_by_more_steps(llama, unbroken, checkpoint, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "out")
    for model, data, change, message in [
        (llama, tiny.CHATS, {}, "is finished"),
        (llama, tiny.CHATS, {"max_steps": 20, "seed": 1}, "--seed was 0 and is now 1"),
        (llama, tiny.CHATS[1:], {"max_steps": 20}, "the data differs"),
        (checkpoint("qwen2"), tiny.CHATS, {"max_steps": 20}, "the model differs"),
    ]:
        with pytest.raises(BlockzooError, match=message):
            blockzoo.train(model, data, out, **OPTIONS | change)
    assert_same_run(out, unbroken)
    (out / "notes.txt").write_text("mine")
    result = blockzoo.train(llama, tiny.CHATS, out, **OPTIONS | {"max_steps": 20})
    assert result.metrics[:9] == tiny.read_rows(unbroken / "metrics.jsonl") and len(result.metrics) == 20
    assert (out / "notes.txt").exists()


def test_a_folder_that_is_taken_is_refused(llama, unbroken, tmp_path):
    with (
        RunFolder(tmp_path / "busy").claimed(has_local_base=True),
        pytest.raises(BlockzooError, match="Another process"),
    ):
        blockzoo.train(llama, tiny.CHATS, tmp_path / "busy")
    blockzoo.save(blockzoo.load(llama), tmp_path / "export")
    with pytest.raises(BlockzooError, match="no run to resume"):
        blockzoo.train(llama, tiny.CHATS, tmp_path / "export")
    newer = shutil.copytree(unbroken, tmp_path / "newer")
    tiny.edit_json(newer / "state/run.json", format=2)
    with pytest.raises(BlockzooError, match="Upgrade"):
        blockzoo.train(llama, tiny.CHATS, newer, **OPTIONS)


def test_a_template_that_writes_the_date_resumes_on_another_day(llama, tmp_path):
    model = tiny.edited(llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ strftime_now('%f') }}" + tiny.TEMPLATE)  # never the same twice
    for steps in (1, 2):
        result = blockzoo.train(model, tiny.CHATS, tmp_path / "out", max_steps=steps, batch_size=1, lora_rank=2)
    assert len(result.metrics) == 2


def test_a_stored_run_of_format_1_would_meet_the_same_batches(llama):
    """If this fails, stored runs would resume on other data or noise. Keep the old way for them, under a new format."""
    model, digest = blockzoo.load(llama), hashlib.sha256()
    rows = [*tiny.CHATS, {"text": "Some text. " * 9}, {"prompt": "a", "completion": "b"}]
    for context, weighting in (("clean", "uniform"), ("noisy", "elbo")):
        blockzoo.to_block_diffusion(model, context=context)
        for batch in blockzoo.batches(model, rows, epochs=2, batch_size=2, max_length=48, loss_weighting=weighting):
            digest.update(b"".join(batch[name].tobytes() for name in sorted(batch)))
    assert digest.hexdigest()[:16] == "02dcebb898a7a1a4"
