"""Published models, built from their dimensions without allocating anything."""

import json

import pytest

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors.description import describe

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "Llama-3.1-8B": ("llama", (128256, 4096, 14336, 32, 32, 8), {}, 8_030_261_248),
    "Qwen3-1.7B": ("qwen3", (151936, 2048, 6144, 28, 16, 8), {"tie_word_embeddings": True}, 1_720_574_976),
    "Qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4), {"head_dim": 128}, 30_532_122_624),
    "DeepSeek-V3": ("deepseek_v3", (129280, 7168, 18432, 61, 128, 128), {}, 671_026_404_352),
    "SDAR-4B": ("sdar", (151936, 2560, 9728, 36, 32, 8), {}, 4_411_424_256),
    "Mistral-7B-v0.1": ("mistral", (32000, 4096, 14336, 32, 32, 8), {}, 7_241_732_096),
    "Mixtral-8x7B": ("mixtral", (32000, 4096, 14336, 32, 32, 8), {}, 46_702_792_704),
    "Gemma-3-1B": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1), {}, 999_885_952),
    "Phi-4": ("phi3", (100352, 5120, 17920, 40, 40, 10), {}, 14_659_507_200),
    "OLMo-2-7B": ("olmo2", (100352, 4096, 11008, 32, 32, 32), {}, 7_298_617_344),
    "Olmo-3-7B": ("olmo3", (100278, 4096, 11008, 32, 32, 32), {}, 7_298_011_136),
    "SmolLM3-3B": ("smollm3", (128256, 2048, 11008, 36, 16, 4), {}, 3_075_098_624),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8), {"num_local_experts": 32}, 20_914_757_184),
}
_GLOBAL_KEYS = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
# Of the multimodal ones, the text model. Google publishes 25.2B and 30.7B, and counts the towers in the E2B's 5.1B.
MODELS |= {
    "Ministral-3-8B": ("ministral3", (131072, 4096, 14336, 34, 32, 8), {}, 8_489_553_920),
    "Gemma-4-E2B": (
        "gemma4_text",
        (262144, 1536, 6144, 35, 8, 1),
        {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
        4_628_569_344,
    ),
    "Gemma-4-26B-A4B": (
        "gemma4_text",
        (262144, 2816, 2112, 30, 16, 8),
        _GLOBAL_KEYS
        | {"num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
        25_233_141_760,
    ),
    "Gemma-4-31B": (
        "gemma4_text",
        (262144, 5376, 21504, 60, 32, 16),
        _GLOBAL_KEYS | {"num_global_key_value_heads": 4},
        30_697_345_280,
    ),
}


def write_config(folder, name):
    model_type, sizes, rest, _ = MODELS[name]
    (folder / "config.json").write_text(
        json.dumps({"model_type": model_type, **dict(zip(KEYS, sizes, strict=True)), **rest})
    )
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_parameter_counts(name, tmp_path, cli):
    assert cli("inspect", model=write_config(tmp_path, name), json=True).records[0]["parameters"] == MODELS[name][3]


def test_sdar_has_the_tensor_names_of_qwen3(tmp_path):
    parts = [f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm", "post_attention_layernorm"]
    modules = [
        "model.embed_tokens",
        "model.norm",
        "lm_head",
        *(f"model.layers.{i}.{p}" for i in range(36) for p in parts),
    ]
    tensors = describe(CheckpointMetadata.read(write_config(tmp_path, "SDAR-4B")).build())
    assert sorted(tensor.name for tensor in tensors) == sorted(f"{module}.weight" for module in modules)


def test_the_softmax_scale_of_deepseek_v3(tmp_path):
    yarn = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    metadata = CheckpointMetadata.read(write_config(tmp_path, "DeepSeek-V3")).with_config(
        rope_scaling=yarn, num_hidden_layers=1
    )
    assert metadata.build().model.layers[0].self_attn.scale * 192**0.5 == pytest.approx(1.87385, abs=1e-5)
