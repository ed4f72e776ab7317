import numpy as np
import pytest
import tiny
from conversion import EMBEDDING, HEAD, IDS, converted
from oracle import assert_same_logits

import blockzoo


@pytest.mark.parametrize(("kind", "mask_id"), [("own", 3), ("reserved", 3), ("spare", 260), ("new", 260)])
def test_the_mask_token_is_picked_recorded_and_initialised_once(llama, kind, mask_id, tmp_path, cli):
    tensors, rows = tiny.read_tensors(llama), 260 if kind == "new" else tiny.VOCAB
    tensors |= {name: tensors[name][:rows] for name in (EMBEDDING, HEAD)}
    source = tiny.edited(llama, tmp_path / "source", tensors, vocab_size=rows)
    if kind != "own":
        tiny.edit_json(source / "tokenizer_config.json", without=["mask_token"])
    if kind == "reserved":
        tiny.byte_tokenizer([*tiny.SPECIAL[:3], "<|reserved_special_token_0|>"]).save(str(source / "tokenizer.json"))

    out = converted(cli, source, tmp_path / "out", block_size=4)
    settings = out.config["block_diffusion"]
    assert (settings["mask_token_id"], settings.get("fresh_mask_token", False)) == (mask_id, kind != "own")
    assert kind in out.err
    assert all(np.array_equal(out.tensors[name][: len(tensor)], tensor) for name, tensor in tensors.items())
    assert_same_logits(blockzoo.load(tmp_path / "out"), tmp_path / "out", IDS % 260)

    model = blockzoo.to_block_diffusion(blockzoo.load(tmp_path / "out"))
    expected = tensors[EMBEDDING][mask_id] if kind == "own" else tensors[EMBEDDING].mean(axis=0)
    np.testing.assert_allclose(model.model.embed_tokens.weight[mask_id], expected, atol=1e-6)
    model.model.embed_tokens.weight[...] = model.model.embed_tokens.weight[...].at[mask_id].set(7)
    blockzoo.save(model, tmp_path / "trained")
    assert (
        blockzoo.to_block_diffusion(blockzoo.load(tmp_path / "trained")).model.embed_tokens.weight[mask_id] == 7
    ).all()
    assert blockzoo.to_block_diffusion(blockzoo.load(source)).unembedding.shape == (max(rows, mask_id + 1), 32)
