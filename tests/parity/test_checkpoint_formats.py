import json

import ml_dtypes
import numpy as np
import pytest
import tiny
from conversion import EMBEDDING, HEAD, IDS, converted
from oracle import Oracle, assert_same_logits, needs_torch, torch, transformers

import blockzoo
from blockzoo.checkpoints.tensors import shards


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_the_stored_type_is_kept_and_recorded(llama, dtype, tmp_path, cli):
    tensors = {name: tensor.astype(dtype) for name, tensor in tiny.read_tensors(llama).items()}
    source = tiny.edited(llama, tmp_path / "narrow", tensors)  # its config still says float32
    out = converted(cli, source, tmp_path / "converted")
    tiny.assert_same_tensors(out.tensors, tensors)
    assert out.config["torch_dtype"] == np.dtype(dtype).name
    blockzoo.save(model := blockzoo.load(source), tmp_path / "saved")
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "saved"), tensors)
    assert_same_logits(model, source, IDS)  # computed in float32


@pytest.mark.parametrize(
    ("case", "wide"),
    [
        ("qwen3.5", ("A_log", "linear_attn.norm.weight")),
        ("nemotron-h", ("gate.weight", "correction_bias", "A_log", ".D", "dt_bias")),
        ("deepseek", ("gate.weight", "correction_bias")),
    ],
)
def test_a_16_bit_model_keeps_its_float32_tensors(checkpoint, case, wide, tmp_path, cli):
    tensors = tiny.read_tensors(checkpoint(case))
    narrow = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    mixed = narrow | {name: x for name, x in tensors.items() if name.endswith(wide)}
    converted(cli, checkpoint(case), tmp_path / "cast", dtype="bfloat16")
    converted(cli, tmp_path / "cast", tmp_path / "copied")
    blockzoo.save(model := blockzoo.load(tmp_path / "cast"), tmp_path / "saved")
    blockzoo.save(model, tmp_path / "saved-cast", dtype="bfloat16")
    for folder in list(tmp_path.iterdir()):
        tiny.assert_same_tensors(tiny.read_tensors(folder), mixed)
        assert tiny.read_json(folder / "config.json")["torch_dtype"] == "bfloat16"
    source = tiny.edited(checkpoint(case), tmp_path / "narrow", narrow)
    tiny.assert_same_tensors(converted(cli, source, tmp_path / "exact").tensors, narrow)


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 3.0},
        {"type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "truncate": False},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "attention_factor": 1.5},
    ],
)
def test_the_old_rope_spelling_is_read(llama, scaling, tmp_path):
    folder = tiny.edited(llama, tmp_path / "old", without=["rope_parameters"], rope_theta=77, rope_scaling=scaling)
    assert_same_logits(blockzoo.load(folder), folder, IDS[:1])


EPSILONS = ("rms_norm_eps", "norm_eps", "layer_norm_epsilon")


@pytest.mark.parametrize("case", {model_type: case for case, (model_type, _) in tiny.CASES.items()}.values())
@needs_torch
def test_absent_keys_mean_what_they_mean_in_transformers(checkpoint, case, tmp_path, cli):
    sizes = {"vocab_size": 64, "hidden_size": 512, "intermediate_size": 8, "num_hidden_layers": 6, "pad_token_id": 0}
    config = sizes | {"num_attention_heads": 128, "model_type": tiny.CASES[case][0]}
    config |= {"head_dim": 4} if case == "ministral" else {}  # transformers has no default for it
    config |= {"layer_types": ["conv", "full_attention"] * 3} if case == "lfm2-moe" else {}  # nor for these
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(theirs).num_parameters()
    assert cli("inspect", model=tmp_path, json=True).records[0]["parameters"] == count
    ours = blockzoo.checkpoints.metadata.CheckpointMetadata.read(tmp_path).config
    theirs.rms_norm_eps = next(getattr(theirs, key) for key in EPSILONS if hasattr(theirs, key))
    for key in (
        "norm_topk_prob",
        "rope_interleave",
        "rms_norm_eps",
        "routed_scaling_factor",
        "max_position_embeddings",
    ):
        assert getattr(ours, key, None) == getattr(theirs, key, None), key
    if case == "nemotron-h":  # it has no RoPE, and no window
        return
    rope = theirs.rope_parameters.get("full_attention", theirs.rope_parameters)
    assert (ours.rope.rope_theta, ours.rope.rope_type) == (rope["rope_theta"], rope["rope_type"])
    kinds = getattr(theirs, "layer_types", ["sliding_attention"] * 6)
    windows = [getattr(theirs, "sliding_window", None) if kind == "sliding_attention" else None for kind in kinds]
    assert list(map(ours.window_of, range(6))) == windows


def test_a_sliding_window_counts_only_when_it_is_used(checkpoint, tmp_path):
    folder = tiny.edited(
        checkpoint("qwen2"), tmp_path / "x", without=["layer_types"], sliding_window=4, max_window_layers=0
    )
    assert_same_logits(blockzoo.load(folder), folder, IDS)


def test_a_stored_head_of_a_tied_model(checkpoint, tmp_path, cli):
    source = checkpoint("qwen2")
    tensors = tiny.read_tensors(source)
    same = tiny.edited(source, tmp_path / "same", tensors | {HEAD: tensors[EMBEDDING]})
    out = converted(cli, same, tmp_path / "same-out")
    assert HEAD not in out.tensors and out.config["tie_word_embeddings"]

    other = tiny.edited(source, tmp_path / "other", tensors | {HEAD: tensors[EMBEDDING][::-1]})
    assert_same_logits(blockzoo.load(other), other, IDS)
    assert not converted(cli, other, tmp_path / "other-out").config["tie_word_embeddings"]
    assert_same_logits(blockzoo.load(other), tmp_path / "other-out", IDS)


@pytest.mark.parametrize("case", ["qwen3-moe", "mixtral"])
def test_fused_experts_are_read_and_written_apart(checkpoint, case, tmp_path, cli):
    apart = tiny.read_tensors(checkpoint(case))
    fused = {name: tensor.numpy() for name, tensor in Oracle(checkpoint(case)).model.state_dict().items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in fused
    source = tiny.edited(checkpoint(case), tmp_path / "fused", fused)
    tiny.assert_same_tensors(converted(cli, source, tmp_path / "out").tensors, apart)


def test_shards_have_an_index_and_a_new_export_leaves_no_stale_one(llama, tmp_path, monkeypatch):
    model, out = blockzoo.load(llama), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 40_000)
        blockzoo.save(model, out)
    assert len(set(tiny.read_json(out / shards.INDEX)["weight_map"].values())) >= 3
    assert_same_logits(model, out, IDS)
    blockzoo.save(model, out)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
