import json
import shutil

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from heads import with_random_head

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.heads.fingerprint import checksum
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata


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
    assert record.keys() >= {"format", "slots", "rank", "alpha", "base", "base_outline", "base_checksum"}
    assert {"model.embed_tokens.masks", "model.layers.1.mlp.up_proj.adapter.down"} < tiny.read_tensors(
        random_head
    ).keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"rank": 3}, "do not fit"),
        ({"rank": 10**12}, "do not fit"),
        ({"slots": 0}, "'slots'"),
        (None, "holds no draft head"),
    ],
)
def test_a_damaged_head_is_refused(llama, random_head, tmp_path, changes, message):
    config = shutil.copytree(random_head, tmp_path / "head") / "config.json"
    tiny.edit_json(config, block_draft=changes and tiny.read_json(config)["block_draft"] | changes)
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(llama, "Hi", draft=config.parent)


def test_a_head_that_is_not_finite_is_neither_written_nor_read(llama, random_head, tmp_path):
    model, tensors = with_random_head(llama), tiny.read_tensors(random_head)
    model.model.embed_tokens.masks[...] *= np.nan
    with pytest.raises(BlockzooError, match="masks is not finite"):
        tiny.saved_head(model, tmp_path / "head")
    tensors["model.embed_tokens.masks"][0] = np.nan
    with pytest.raises(BlockzooError, match=r"masks in .* not finite"):
        blockzoo.generate(llama, "Hi", draft=tiny.edited(random_head, tmp_path / "head", tensors))


@pytest.fixture
def warning(caplog):
    """What is logged when a head is put on a base."""

    def attach(head, base):
        caplog.clear()
        open_head(str(head), CheckpointMetadata.read(base)).attached(blockzoo.load(base))
        return caplog.text

    return attach


def test_other_rope_settings_or_another_tokenizer_give_a_warning(llama, random_head, tmp_path, warning):
    rope = tiny.read_json(llama / "config.json")["rope_parameters"]
    base = tiny.edited(llama, tmp_path / "base", rope_parameters=rope | {"factor": 8})
    assert "other RoPE settings (factor is 8.0, not 4.0) than" in warning(random_head, base)
    tiny.byte_tokenizer(tiny.SPECIAL[::-1]).save(str(base / "tokenizer.json"))
    assert "and another tokenizer" in warning(random_head, base)

    older = shutil.copytree(random_head, tmp_path / "older") / "config.json"
    record = tiny.read_json(older)["block_draft"]
    del record["base_rope"], record["base_tokenizer"]
    tiny.edit_json(older, block_draft=record)
    assert not warning(older.parent, base)


def test_another_spelling_of_the_same_base_gives_no_warning(llama, random_head, tmp_path, warning):
    rope = tiny.read_json(llama / "config.json")["rope_parameters"]
    older = {"rope_theta": int(rope.pop("rope_theta")), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    base = tiny.edited(llama, tmp_path / "base", without=["rope_parameters"], max_position_embeddings=99, **older)
    (base / "tokenizer.json").write_text(json.dumps(tiny.read_json(base / "tokenizer.json"), indent=7, sort_keys=True))
    assert not warning(random_head, base)


def test_a_head_is_no_model(random_head):
    with pytest.raises(BlockzooError, match="Pass it as --draft"):
        blockzoo.load(random_head)
