from dataclasses import dataclass

import pytest
import tiny

import blockzoo
from blockzoo.models.llama3 import LlamaConfig, llama_layer

HUGE = 12 * 10**7


@pytest.mark.parametrize(
    ("case", "key"),
    [
        *[("llama", key) for key in ("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size")],
        ("llama", "head_dim"),
        *[("qwen3-moe", key) for key in ("num_local_experts", "moe_intermediate_size")],
        *[("deepseek", key) for key in ("n_routed_experts", "n_shared_experts", "num_nextn_predict_layers")],
        *[("deepseek", key) for key in ("kv_lora_rank", "qk_rope_head_dim", "num_attention_heads")],
    ],
)
def test_a_huge_setting_is_named(checkpoint, tmp_path, cli, case, key):
    result = cli("inspect", model=tiny.edited(checkpoint(case), tmp_path / "x", **{key: HUGE}))
    assert f"{key.replace('local_', '')}' in config.json is 120,000,000, and the limit is" in result.err


@pytest.mark.parametrize(
    ("sizes", "unit"),
    [({}, "tensors"), ({"num_hidden_layers": 2, "hidden_size": 2**16, "moe_intermediate_size": 2**18}, "parameters")],
)
def test_settings_that_multiply_to_too_much(checkpoint, tmp_path, cli, sizes, unit):
    sizes = {"num_local_experts": 8000, "num_hidden_layers": 50} | sizes
    assert (
        f"{unit}, and the limit"
        in cli("inspect", model=tiny.edited(checkpoint("qwen3-moe"), tmp_path / "x", **sizes)).err
    )


def test_random_weights_must_fit_the_memory(llama, chats, tmp_path, cli):
    model = tiny.edited(llama, tmp_path / "x", hidden_size=2**17, intermediate_size=2**19, num_hidden_layers=30)
    assert "GB of memory" in cli("train", model=model, data=chats, output_dir=tmp_path / "run", from_scratch=True).err
    assert not (tmp_path / "run").exists()


def test_a_huge_block_size(llama, tmp_path, cli):
    record = {"format": 1, "contract": tiny.SHIFTED, "block_size": HUGE, "mask_token_id": 3, "context": "clean"}
    assert "120,000,000" in cli("inspect", model=tiny.edited(llama, tmp_path / "x", block_diffusion=record)).err


@pytest.mark.usefixtures("own_registries")
def test_the_limits_hold_for_a_plugins_own_settings(llama, tmp_path, cli):
    @dataclass(frozen=True, kw_only=True)
    class Config(LlamaConfig):
        num_dense_layers: int
        random_seed: int

    contracts = {"contracts": [tiny.SHIFTED], "default_contract": tiny.SHIFTED}
    blockzoo.register_architecture("own", class_name="Own", config=Config, layer=llama_layer, **contracts)
    model = tiny.edited(llama, tmp_path / "x", model_type="own", random_seed=HUGE, num_dense_layers=1)
    assert cli("inspect", model=model).status == 0
    tiny.edit_json(model / "config.json", num_dense_layers=HUGE)
    assert "'num_dense_layers' in config.json is 120,000,000" in cli("inspect", model=model).err
