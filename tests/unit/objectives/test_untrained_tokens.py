from unittest import mock

import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo.objectives.untrained_tokens import untrained_rows

SPARE = tiny.VOCAB - 1


def test_rows_that_cannot_be_told_apart_are_found():
    rng = np.random.default_rng(0)
    matrix = rng.normal(1, 1, (9000, 16)).astype("f")
    matrix[1], matrix[2], matrix[3] = 1e-20, matrix.mean(0), matrix[8999] + rng.normal(0, 0.01, 16)
    matrix[4] = matrix[5]
    assert untrained_rows(matrix, list(range(200)), stop_ids=[]) == [1, 2, 3, 4, 5]
    assert untrained_rows(matrix, [3, 4], stop_ids=[3, 4, 5]) == [3]  # either of 4 and 5 stops an answer


@pytest.mark.parametrize(
    ("case", "token", "options", "warning"),
    [
        ("llama", tiny.END, {"lora_rank": 2}, "The stop token '<end>' is untrained"),
        ("qwen2", tiny.END, {"lora_rank": 2, "objective": "block_diffusion"}, "The stop token '<end>' is untrained"),
        ("llama", tiny.TURN, {"lora_rank": 2, "scope": "all"}, "The special token '<turn>' is untrained"),
        ("llama", tiny.TURN, {"lora_rank": 2}, None),  # it is not scored
        ("llama", tiny.END, {}, None),
        ("llama", tiny.END, {"objective": "block_draft"}, None),
    ],
)
def test_lora_warns_before_it_trains(checkpoint, tmp_path, caplog, case, token, options, warning):
    tensors = tiny.read_tensors(checkpoint(case))
    matrix = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    matrix[token] = matrix[SPARE]
    model = tiny.edited(checkpoint(case), tmp_path / "model", tensors)
    with mock.patch("blockzoo.training.loop.Trainer", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        blockzoo.train(model, tiny.CHATS, tmp_path / "out", **options)
    found = [message for message in caplog.messages if "untrained" in message]
    assert [message[: len(warning or "")] for message in found] == ([warning] if warning else [])
    assert all("--lora-rank" in message for message in found)
