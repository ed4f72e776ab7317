"""The families with recurrent layers, as they are published."""

import json

import numpy as np
import pytest
import tiny
from oracle import assert_same_logits, needs_torch

import blockzoo
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.sharding.parameters import named_variables
from blockzoo.training.setup import initialise
from blockzoo.verification.reference import Reference

KEYS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
NANO = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "intermediate_size": 1856,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
MODELS = {
    "Qwen3.5-0.8B": (
        ("qwen3_5_text", 248320, 1024, 24, 8, 2),
        {"intermediate_size": 3584, "linear_num_value_heads": 16, "tie_word_embeddings": True},
        752_393_024,
    ),
    "Qwen3.5-35B-A3B": (("qwen3_5_moe_text", 248320, 2048, 40, 16, 2), {}, 34_660_610_688),
    "LFM2-350M": (
        ("lfm2", 65536, 1024, 16, 16, 8),
        {"block_ff_dim": 6656, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
        354_483_968,
    ),
    "LFM2-8B-A1B": (
        ("lfm2_moe", 65536, 2048, 24, 32, 8),
        {"intermediate_size": 7168, "layer_types": ["conv", "conv", "full_attention", "conv"] * 6},
        8_339_929_856,
    ),
    "Nemotron-3-Nano-30B-A3B": (("nemotron_h", 131072, 2688, 52, 32, 2), NANO, 31_577_937_344),
}


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_parameter_counts(name, tmp_path, cli):
    sizes, rest, count = MODELS[name]
    write_config(tmp_path, dict(zip(KEYS, sizes, strict=True)) | rest)
    assert cli("inspect", model=tmp_path, json=True).records[0]["parameters"] == count


@needs_torch
@pytest.mark.parametrize("infinity", [np.inf, {"__float__": "Infinity"}])
def test_nemotron_with_a_pattern_and_no_limit_on_its_time_step(checkpoint, infinity, tmp_path):
    older = {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.0, infinity]}
    source = tiny.edited(checkpoint("nemotron-h"), tmp_path / "source", without=["layers_block_type"], **older)
    blockzoo.save(model := blockzoo.load(source), tmp_path / "out")
    assert_same_logits(model, tmp_path / "out", tiny.token_ids(3, 40))
    assert Reference(WeightReader(CheckpointMetadata.read(source))).windows == []  # `parity` can load it


def test_the_checks_pass(checkpoint):
    report = blockzoo.check(checkpoint("qwen3.5"), contract=tiny.SAME_POSITION)
    assert report.passed, report


def test_random_weights_have_the_decays_and_time_steps_of_transformers(tmp_path):
    def drawn(case, name, **changes):
        model = initialise(CheckpointMetadata.read(write_config(tmp_path, tiny.config_of(case, **changes))).build(), 0)
        return np.asarray(named_variables(model)[f"model.layers.0.{name}"][...])

    rates = np.exp(drawn("qwen3.5", "linear_attn.A_log", linear_num_value_heads=200))
    assert 0.01 <= rates.min() < 1 and 7 < rates.mean() < 9 and 15 < rates.max() <= 16
    np.testing.assert_allclose(np.exp(drawn("nemotron-h", "mixer.A_log")), [1, 2, 3, 4, 5, 6], rtol=1e-6)
    time_steps = np.log1p(np.exp(drawn("nemotron-h", "mixer.dt_bias", mamba_num_heads=200)))
    np.testing.assert_allclose(np.log10(np.percentile(time_steps, [0, 50, 100])), [-3, -2, -1], atol=0.15)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("qwen3.5", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "layer_types"),
        ("lfm2-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "hybrid_override_pattern"),
        ("nemotron-h", {"n_groups": 4}, "n_groups"),
        ("nemotron-h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(case, changes, named, tmp_path, cli):
    result = cli("inspect", model=write_config(tmp_path, tiny.config_of(case, **changes)))
    assert result.status == 2 and named in result.err


def test_a_router_bias_that_an_adapter_cannot_hold_is_refused(checkpoint, tmp_path):
    with pytest.raises(blockzoo.BlockzooError, match="only together with all its experts"):
        blockzoo.train(checkpoint("lfm2-moe"), tiny.CHATS, tmp_path / "out", lora_rank=2, router_bias_rate=0.01)
