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


@pytest.mark.parametrize("name", ["model", "data", "output_dir", "eval_data", "on_step", "export_only"])
def test_train_refuses_an_argument_of_a_wrong_type(llama, tmp_path, name):
    right = {"model": llama, "data": tiny.CHATS, "output_dir": tmp_path / "out"}
    for wrong in (5, b"bytes", {"a": 1}, [None], *([None] if name in right else ["yes"])):
        with pytest.raises(BlockzooError):
            blockzoo.train(**right | {name: wrong})
    assert not list(tmp_path.iterdir())


def test_batches_and_loss_refuse_arguments_of_wrong_types(llama):
    model = blockzoo.load(llama)
    for wrong in ({"model": None}, {"data": None}, {"epochs": "2"}, {"epochs": [1]}):
        with pytest.raises(BlockzooError):
            blockzoo.batches(**{"model": model, "data": tiny.CHATS} | wrong)
    batch = next(blockzoo.batches(model, tiny.CHATS))
    ids = batch["token_ids"]
    fields = [{"token_ids": ids.tolist()}, {"token_ids": ids * 1.0}, {"position": ids.astype(str)}, {"block": None}]
    wrong = [(None, batch), (llama, batch), (batch, model), (model, None), (model, [batch])]
    for arguments in (*wrong, *((model, batch | field) for field in fields)):
        with pytest.raises(BlockzooError):
            blockzoo.loss(*arguments)
