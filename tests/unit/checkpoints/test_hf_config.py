import pytest
import tiny
from conversion import converted
from oracle import needs_torch

import blockzoo
from blockzoo import BlockzooError


@needs_torch  # which writes the new one
def test_the_old_spelling_is_written_and_unknown_keys_are_kept(checkpoint, tmp_path, cli):
    source = tiny.edited(checkpoint("qwen3-moe"), tmp_path / "source", my_key=[1], auto_map={"AutoModel": "x.Y"})
    config = converted(cli, source, tmp_path / "out").config
    assert config.keys().isdisjoint({"rope_parameters", "dtype", "num_local_experts", "auto_map"})
    assert (config["rope_theta"], config["num_experts"], config["my_key"]) == (10_000, 12, [1])
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "out/config.json").stat().st_mode


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2'.*not supported.*llama"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "no multiple"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
        ("llama", {"vision_config": {}}, "images"),
        ("llama", {"audio_config": {}}, "audio"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek", {"n_group": 5}, "n_group"),
    ],
)
def test_what_is_not_implemented_is_refused(checkpoint, case, config, message, tmp_path):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.load(tiny.edited(checkpoint(case), tmp_path / "bad", **config))
