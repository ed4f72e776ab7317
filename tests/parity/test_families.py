"""What single families bring, and the conformance suite on the one that differs most from Llama."""

import json

import numpy as np
import pytest
import tiny
from conversion import IDS, converted
from oracle import Oracle, assert_same_logits, needs_torch, torch

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.metadata import CheckpointMetadata

pytestmark = needs_torch


def test_the_conformance_suite_passes():
    """The guide to extending runs it on a family with its own embedding and logits."""
    blockzoo.assert_conformance(tiny.config_of("gpt-oss"))


@pytest.mark.parametrize("contract", [None, *tiny.CONTRACTS])
def test_rows_of_any_length_decode_far_past_the_window(checkpoint, contract):
    """The cache holds 32 entries. Short rows wait while long ones are prefilled, and all write over it twice."""
    model = blockzoo.load(checkpoint("mistral"))
    model = blockzoo.to_block_diffusion(model, contract=contract) if contract else model
    reference = Oracle(checkpoint("mistral"), *model.grid, mask_id=tiny.MASK if contract else None)
    prompts = [tiny.token_ids(1, length, length)[0].tolist() for length in (2, 17, 32, 101)]
    answers = blockzoo.generate(model, prompts, max_new_tokens=70, threshold=0.07)
    assert [answer.token_ids for answer in answers] == [reference.generate(prompt, 70, 0.07) for prompt in prompts]
    assert max(len(answer.token_ids) for answer in answers) > 64


def test_gemma_as_transformers_4_spells_it(checkpoint, tmp_path, cli):
    older = {"rope_theta": 700.0, "rope_local_base_freq": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    source = tiny.edited(checkpoint("gemma3"), tmp_path / "old", without=newer, sliding_window_pattern=2, **older)
    assert_same_logits(blockzoo.load(source), source, IDS)
    assert older.items() <= converted(cli, source, tmp_path / "out").config.items()


def test_longrope_takes_its_long_factors_only_when_it_is_asked_to(checkpoint, tmp_path, cli):
    source = checkpoint("phi3")
    model, ids = blockzoo.load(source), tiny.token_ids(1, 140)
    assert_same_logits(model, source, ids[:, :128])
    assert len(blockzoo.generate(model, ids[:, :120].tolist())[0].token_ids) <= 8
    for attempt in (
        lambda: model(ids[:, :129]),
        lambda: blockzoo.generate(model, ids[:, :120].tolist(), max_new_tokens=9),
    ):
        with pytest.raises(BlockzooError, match=r"129 tokens, and this model takes 128: .*--long-context"):
            attempt()

    assert_same_logits(long := blockzoo.load(source, long_context=True), source, ids)
    converted(cli, source, tmp_path / "long", long_context=True)
    assert_same_logits(long, tmp_path / "long", ids[:, :128])  # the copy has the long factors in transformers too


def test_a_run_past_longropes_original_context_exports_the_long_factors(checkpoint, tmp_path):
    blockzoo.train(checkpoint("phi3"), tiny.CHATS, tmp_path, max_length=129, max_steps=1, batch_size=1, lora_rank=2)
    for folder in (tmp_path, tmp_path / "adapter"):
        config = CheckpointMetadata.read(folder).config
        assert (config.rope.short_factor, config.longest_input) == ((2, 5), 256)
    assert tiny.read_json(tmp_path / "adapter/blockzoo_adapter.json")["format"] == 3  # which earlier releases refuse


def test_a_head_cannot_switch_the_factors_of_its_base(checkpoint, tmp_path):
    with pytest.raises(BlockzooError, match=r"--max-length is 129.*convert --long-context"):
        blockzoo.train(checkpoint("phi3"), tiny.CHATS, tmp_path, max_length=129, objective="block_draft")
    assert not list(tmp_path.iterdir())


def test_long_context_needs_longrope(llama, tmp_path, cli):
    with pytest.raises(BlockzooError, match=r"has no LongRoPE.*YaRN"):
        blockzoo.load(llama, long_context=True)
    assert "has no LongRoPE" in cli("convert", model=llama, output_dir=tmp_path / "out", long_context=True).err
    assert not (tmp_path / "out").exists()


def test_ministral3_keeps_plain_rope(checkpoint, tmp_path, cli):
    from transformers import AutoConfig

    plain = {"rope_type": "default", "rope_theta": 70.0}
    source = tiny.edited(checkpoint("ministral3"), tmp_path / "plain", rope_parameters=plain)
    converted(cli, source, out := tmp_path / "out")
    assert CheckpointMetadata.read(out).config == CheckpointMetadata.read(source).config
    assert AutoConfig.from_pretrained(out).rope_parameters == plain


@pytest.mark.parametrize(("original", "context"), [(256, 1024), (None, 1024), (24, 256)])
def test_yarn_raises_the_context(llama, original, context, tmp_path, cli):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": original}
    source = tiny.edited(llama, tmp_path / "yarn", rope_parameters=yarn)
    assert cli("inspect", model=source, json=True).records[0]["context_length"] == context
    assert converted(cli, source, tmp_path / "out").config["max_position_embeddings"] == 256


def test_mxfp4_experts_are_widened_as_transformers_does(checkpoint, tmp_path, cli):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, rng = tiny.read_tensors(checkpoint("gpt-oss")), np.random.default_rng(0)
    packed, expected = dict(plain), {}
    for name in [name for name in plain if name.endswith("_proj")]:
        count, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = rng.integers(256, size=(count, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = packed[f"{name}_scales"] = rng.integers(120, 126, size=blocks.shape[:-1], dtype=np.uint8)
        expected[name] = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)).float().numpy()
    quantized = {"quantization_config": {"quant_method": "mxfp4"}}
    source = tiny.edited(checkpoint("gpt-oss"), tmp_path / "packed", packed, **quantized)
    out = converted(cli, source, tmp_path / "out")
    assert len(expected) == 4 and "quantization_config" not in out.config
    tiny.assert_same_tensors({name: x.astype("f") for name, x in out.tensors.items()}, plain | expected)
    assert_same_logits(blockzoo.load(source), tmp_path / "out", IDS)
    answer = blockzoo.generate(source, [[5, 6]], max_new_tokens=9)[0]
    assert answer.token_ids == Oracle(tmp_path / "out", mask_id=None).generate([5, 6], 9)

    scales[0, 0, 0] = 255  # stands for NaN
    with pytest.raises(BlockzooError, match="times its scales is not finite"):
        blockzoo.load(tiny.edited(checkpoint("gpt-oss"), tmp_path / "damaged", packed, **quantized))


def test_kimi_is_exported_as_deepseek_with_its_tiktoken_file(checkpoint, tmp_path, cli):
    source = tiny.edited(
        checkpoint("deepseek"), tmp_path / "kimi", model_type="kimi_k2", auto_map={"AutoConfig": "x.Y"}
    )
    (source / "tokenizer.json").unlink()
    (source / "tiktoken.model").write_text("IQ== 0\n")
    assert converted(cli, source, tmp_path / "out").config["model_type"] == "deepseek_v3"
    assert (tmp_path / "out/tiktoken.model").read_text() == "IQ== 0\n"
    assert blockzoo.parity(source).passed
    assert "convert_tiktoken_to_fast" in cli("generate", model=source, prompt="Hi").err


def test_an_export_names_no_tokenizer_code(llama, tmp_path):
    import transformers

    settings = (source := tiny.edited(llama, tmp_path / "source")) / "tokenizer_config.json"
    own_code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | own_code))
    blockzoo.save(blockzoo.load(source), tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert tokenizer.encode("Tea<end>") == tiny.byte_tokenizer().encode("Tea<end>").ids


def test_a_mistral_with_layer_types_is_a_ministral(checkpoint, tmp_path):
    source = tiny.edited(checkpoint("ministral"), tmp_path / "x", model_type="mistral")
    assert_same_logits(blockzoo.load(source), checkpoint("ministral"), IDS)


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("gemma4-edge", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-edge", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4-edge", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gemma4-edge", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ("gemma4-edge", {"per_layer_config": {"1": {"head_dim": 8}}}, "head_dim"),
        ("gemma4-moe", {"top_k_experts": None}, "top_k_experts"),
        ("gemma4-unified", {"enable_moe_block": True}, "enable_moe_block"),
        ("olmo3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("phi3", {"head_dim": 16}, "short_factor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(case, changes, named, tmp_path, cli):
    (tmp_path / "config.json").write_text(json.dumps(tiny.config_of(case, **changes)))
    result = cli("inspect", model=tmp_path)
    assert result.status == 2 and named in result.err


def test_gemma4_takes_its_experts_only_fused(checkpoint, tmp_path):
    tensors = tiny.read_tensors(checkpoint("gemma4-moe"))
    fused = "model.layers.0.experts.down_proj"
    separate = {f"model.layers.0.experts.{i}.down_proj.weight": x for i, x in enumerate(tensors.pop(fused))}
    with pytest.raises(BlockzooError, match=rf"Missing \(1\): {fused}"):
        blockzoo.load(tiny.edited(checkpoint("gemma4-moe"), tmp_path / "separate", tensors | separate))
