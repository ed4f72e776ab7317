import pytest
import tiny
from conversion import converted
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError


@pytest.mark.parametrize(
    ("case", "config", "options", "contract", "block_size"),
    [
        ("qwen3", {"model_type": "sdar", "mask_token_id": 3, "attn_implementation": "flex"}, {}, tiny.SAME_POSITION, 4),
        ("qwen3-moe", {"model_type": "sdar_moe", "block_size": 8}, {"mask_token_id": 3}, tiny.SAME_POSITION, 8),
        ("qwen2", {"model_type": "Fast_dLLM_Qwen", "bd_size": 6}, {"mask_token_id": 3}, tiny.SHIFTED, 6),
        ("llama", {"model_type": "a2d-llama"}, {"block_size": 2}, tiny.SAME_POSITION, 2),
    ],
)
def test_published_checkpoints_load_with_their_contract(
    checkpoint, case, config, options, contract, block_size, tmp_path, cli
):
    source = tiny.edited(checkpoint(case), tmp_path / "source", auto_map={"AutoModel": "code.Model"}, **config)
    (source / "code.py").write_text("raise SystemExit('remote code ran')")
    out = converted(cli, source, tmp_path / "out", **options)
    assert (
        out.config["block_diffusion"]["base_model_type"] == tiny.CASES[case][0]
        and f"Assumed: --contract {contract}" in out.err
    )
    reference = Oracle(tmp_path / "out", block_size, contract == tiny.SHIFTED)
    (answer,) = blockzoo.generate(source, [[5, 6, 7]], max_new_tokens=9, **options)
    assert answer.token_ids == reference.generate([5, 6, 7], 9)
    tiny.assert_same_tensors(out.tensors, tiny.read_tensors(source))
    assert "fresh_mask_token" not in out.config["block_diffusion"]


def test_published_checkpoints_tune_further_and_ask_for_what_they_lack(llama, tmp_path):
    source = tiny.edited(llama, tmp_path / "source", model_type="a2d-llama")
    with pytest.raises(BlockzooError, match="--block-size"):
        blockzoo.load(source)
    with pytest.raises(BlockzooError, match="--block-size"):
        blockzoo.batches(source, tiny.CHATS)
    blockzoo.train(source, tiny.CHATS, tmp_path / "out", block_size=2, max_steps=1, batch_size=1)
    assert blockzoo.load(tmp_path / "out").grid == (2, 0)


@pytest.mark.parametrize(("model_type", "block_size", "mask_id"), [("sdar", 4, 151669), ("Fast_dLLM_Qwen", 32, 151665)])
def test_published_defaults(checkpoint, model_type, block_size, mask_id, tmp_path, cli):
    source = tiny.edited(checkpoint("qwen2"), tmp_path / "source", model_type=model_type, vocab_size=151936)
    settings = cli("inspect", model=source, json=True).records[0]["block_diffusion"]
    assert (settings["block_size"], settings["mask_token_id"]) == (block_size, mask_id)
