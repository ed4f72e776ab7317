"""Stop, damage and compare training runs."""

import pytest
import tiny

import blockzoo

OPTIONS = {"objective": "block_diffusion", "max_steps": 9, "save_every": 2, "batch_size": 1, "learning_rate": 0.01}


def stopped(model, data, folder, at, **options):
    def stop(metrics, _):
        if metrics["step"] == at:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        blockzoo.train(model, data, folder, on_step=stop, **options)
    return folder


def saved_steps(folder):
    return sorted(path.name for path in (folder / "state").glob("[0-9]*"))


def files_in(folder):
    return {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def largest_file(folder):
    return max(files_in(folder), key=lambda file: file.stat().st_size)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def logged(folder):
    return [line | {"tokens_per_second": 0} for line in tiny.read_rows(folder / "metrics.jsonl")]


def assert_same_run(folder, other):
    tiny.assert_same_tensors(tiny.read_tensors(folder), tiny.read_tensors(other))
    lines = logged(folder)
    assert lines == logged(other) and [line["step"] for line in lines] == list(range(1, len(lines) + 1))
