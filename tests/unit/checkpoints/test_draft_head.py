import shutil

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from heads import with_random_head

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.draft_head import checksum


def test_another_base_is_refused(llama, checkpoint, random_head, tmp_path):
    tensors = tiny.read_tensors(llama)
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 0.1
    for other, message in [(tiny.edited(llama, tmp_path / "x", tensors), "weights"), (checkpoint("qwen2"), "size")]:
        with pytest.raises(BlockzooError, match=f"trained for another base.*{message}"):
            blockzoo.generate(other, "Hi", draft=random_head)
    with pytest.raises(BlockzooError, match="needs a causal base"):
        blockzoo.generate(blockzoo.to_block_diffusion(blockzoo.load(llama)), "Hi", draft=random_head)
    assert checksum(blockzoo.load(llama, "bfloat16")) == checksum(blockzoo.load(llama))


def test_format_1_keeps_its_names_and_its_checksum(llama, random_head):
    model = blockzoo.load(llama)
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        variable[...] = jax.numpy.asarray(np.arange(variable.size).reshape(variable.shape) % 97 - 9, "float32")
    assert checksum(model)[:16] == "7975bca63ca07b95"
    record = tiny.read_json(random_head / "config.json")["block_draft"]
    assert record.keys() == {"format", "slots", "rank", "alpha", "base", "base_outline", "base_checksum"}
    assert {"model.embed_tokens.masks", "model.layers.1.mlp.up_proj.adapter.down"} < tiny.read_tensors(
        random_head
    ).keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "Upgrade"), ({"rank": 3}, "do not fit"), ({"slots": 0}, "'slots'"), (None, "holds no draft head")],
)
def test_a_damaged_head_is_refused(llama, random_head, tmp_path, changes, message):
    config = shutil.copytree(random_head, tmp_path / "head") / "config.json"
    tiny.edit_json(config, block_draft=changes and tiny.read_json(config)["block_draft"] | changes)
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(llama, "Hi", draft=config.parent)


def test_a_head_that_is_not_finite_is_refused(llama, tmp_path):
    model = with_random_head(llama)
    model.model.embed_tokens.masks[...] *= np.nan
    with pytest.raises(BlockzooError, match="not finite"):
        blockzoo.generate(llama, "Hi", draft=tiny.saved_head(model, tmp_path / "head"))


def test_a_head_is_no_model(random_head):
    with pytest.raises(BlockzooError, match="Pass it as --draft"):
        blockzoo.load(random_head)
