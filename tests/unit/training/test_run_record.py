import dataclasses
import json

import pytest
import tiny
from released import FIXTURES

from blockzoo import BlockzooError
from blockzoo.checkpoints.diffusion import resolve_diffusion
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.options.model import DiffusionOptions
from blockzoo.training.run.metrics import read_metrics
from blockzoo.training.run.migrations import read_record, with_mask_token
from blockzoo.training.run.record import MaskToken

RELEASED = tiny.read_json(FIXTURES / "full-run/state/run.json")
LINES = [json.dumps({"step": step, "loss": 1.5, "num_tokens": 9}).encode() for step in (1, 2, 3)]


def without(record, key):
    return {name: value for name, value in record.items() if name != key}


@pytest.fixture
def read(tmp_path):
    def read(record):
        (tmp_path / "run.json").write_text(record if isinstance(record, str) else json.dumps(record))
        return read_record(tmp_path / "run.json")

    return read


@pytest.mark.parametrize("key", without(RELEASED, "initial_eval_loss"))
def test_a_key_that_is_missing_or_of_a_wrong_type_is_named(read, key):
    with pytest.raises(BlockzooError, match=f"run.json is damaged: '{key}' is missing"):
        read(without(RELEASED, key))
    for wrong in ("3", None, [1], -1.5):
        with pytest.raises(BlockzooError, match=f"run.json is damaged: '{key}' cannot be"):
            read(RELEASED | {key: wrong})


def test_damage_inside_a_key_or_to_the_whole_is_named(read):
    for outer, inner in (("digests", "held-out data"), *(("config", name) for name in RELEASED["config"])):
        with pytest.raises(BlockzooError, match=f"'{outer}.{inner}' is missing"):
            read(RELEASED | {outer: without(RELEASED[outer], inner)})
    for text in ("", "[]", '{"format": 1', "[" * 10**5):
        with pytest.raises(BlockzooError, match="not a whole JSON object"):
            read(text)


def test_every_form_of_a_released_record_is_read_and_written_whole(read):
    unevaluated = without(RELEASED, "initial_eval_loss")
    odd_path = RELEASED | {"config": RELEASED["config"] | {"data": "caf\udce9.txt"}}
    for record in (unevaluated, odd_path, RELEASED | {"finished": True, "started": "2026-01-02T03:04:05"}):
        assert json.loads(read(record).to_json()).items() >= record.items()


def test_a_released_run_has_exported_its_last_step_if_it_is_finished(read):
    assert [read(RELEASED | {"finished": done}).exported_step for done in (False, True)] == [None, RELEASED["steps"]]


@pytest.mark.parametrize("line", [b"", b"\xff\0", b"[]", b'{"step": 2}', LINES[1][:-1] + b', "eval_loss": "low"}'])
def test_a_damaged_line_of_the_log_matters_only_up_to_the_saved_step(tmp_path, line):
    (file := tmp_path / "metrics.jsonl").write_bytes(b"\n".join([LINES[0], line, LINES[2]]))
    assert read_metrics(file, 1) == [json.loads(LINES[0])]
    with pytest.raises(BlockzooError, match=r"metrics.jsonl, line 2, is damaged"):
        read_metrics(file, 3)
    assert [line["step"] for line in read_metrics(file, 3, skip_damaged=True)] == [1, 3]


def test_a_log_that_lacks_steps_is_cut_by_their_numbers(tmp_path):
    (file := tmp_path / "metrics.jsonl").write_bytes(b"\n".join(LINES[1:]))
    assert [line["step"] for line in read_metrics(file, 2)] == [2]


def test_a_recorded_mask_token_adds_a_row_only_if_it_needs_one(llama):
    picked = resolve_diffusion(CheckpointMetadata.read(llama), DiffusionOptions())
    grown = with_mask_token(picked, MaskToken(id=tiny.VOCAB, fresh=True))
    assert (grown.config.vocab_size, grown.new_rows) == (tiny.VOCAB + 1, 1)
    assert grown.diffusion == dataclasses.replace(picked.diffusion, mask_token_id=tiny.VOCAB, fresh_mask_token=True)
    back = with_mask_token(grown, MaskToken(id=tiny.MASK, fresh=False))
    assert back == picked and not back.new_rows
    with pytest.raises(BlockzooError, match="outside the vocabulary"):
        with_mask_token(picked, MaskToken(id=tiny.VOCAB + 1, fresh=True))
