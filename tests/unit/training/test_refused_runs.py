import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 8}, "--objective block_diffusion"),
        ({"loss_weighting": "elbo"}, "--objective block_diffusion"),
        ({"objective": "dpo"}, "preference pairs"),
        ({"objective": "mtp"}, "multi-token prediction"),
        ({"use_multimodal": True}, "images"),
        ({"use_audio": True}, "audio"),
        ({"learning_rate": float("nan")}, "--learning-rate"),
        ({"max_step": 3}, "Did you mean 'max_steps'"),
        ({"row_length": 5}, "nothing to score.*--row-length 5"),
        ({"eval_fraction": 0.9}, "too few"),
        ({"lora_rank": 2, "from_scratch": True}, "Give one"),
    ],
)
def test_a_refused_run_leaves_nothing_behind(llama, tmp_path, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.train(llama, tiny.CHATS, tmp_path / "new/out", **options)
    assert not list(tmp_path.iterdir())
