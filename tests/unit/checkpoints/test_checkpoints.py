import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tiny
from oracle import Oracle, assert_same_logits, needs_torch, torch, transformers

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints import shards

EMBEDDING, HEAD, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"
IDS = tiny.token_ids(3, 40)


def converted(cli, source, folder, **flags):
    result = cli("convert", model=source, output_dir=folder, **flags)
    assert result.status == 0, result.err
    return SimpleNamespace(
        tensors=tiny.read_tensors(folder), config=tiny.read_json(folder / "config.json"), err=result.err
    )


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


@needs_torch  # which writes the new one
def test_the_old_spelling_is_written_and_unknown_keys_are_kept(checkpoint, tmp_path, cli):
    source = tiny.edited(checkpoint("qwen3-moe"), tmp_path / "source", my_key=[1], auto_map={"AutoModel": "x.Y"})
    config = converted(cli, source, tmp_path / "out").config
    assert config.keys().isdisjoint({"rope_parameters", "dtype", "num_local_experts", "auto_map"})
    assert (config["rope_theta"], config["num_experts"], config["my_key"]) == (10_000, 12, [1])
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "out/config.json").stat().st_mode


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


@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3", "qwen3-moe", "deepseek"])
@needs_torch
def test_absent_keys_mean_what_they_mean_in_transformers(checkpoint, case, tmp_path, cli):
    sizes = {"vocab_size": 64, "hidden_size": 512, "intermediate_size": 8, "num_hidden_layers": 4}
    config = sizes | {"num_attention_heads": 128, "model_type": tiny.CASES[case][0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(theirs).num_parameters()
    assert cli("inspect", model=tmp_path, json=True).records[0]["parameters"] == count
    ours = blockzoo.checkpoints.metadata.CheckpointMetadata.read(tmp_path).config
    for key in (
        "norm_topk_prob",
        "rope_interleave",
        "rms_norm_eps",
        "routed_scaling_factor",
        "max_position_embeddings",
    ):
        assert getattr(ours, key, None) == getattr(theirs, key, None), key


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2'.*not supported.*llama"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "no multiple"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("llama", {"vision_config": {}}, "images"),
        ("llama", {"audio_config": {}}, "audio"),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "layer_types": ["sliding_attention"]}, "sliding"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek", {"n_group": 5}, "n_group"),
    ],
)
def test_what_is_not_implemented_is_refused(checkpoint, case, config, message, tmp_path):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.load(tiny.edited(checkpoint(case), tmp_path / "bad", **config))


def test_a_sliding_window_counts_only_when_it_is_used(checkpoint, tmp_path):
    folder = tiny.edited(
        checkpoint("qwen2"), tmp_path / "x", without=["layer_types"], sliding_window=4, max_window_layers=0
    )
    assert_same_logits(blockzoo.load(folder), folder, IDS)


def test_all_faulty_tensors_are_reported_at_once(llama, tmp_path):
    tensors = tiny.read_tensors(llama)
    del tensors[HEAD]  # untied, so it is needed
    tensors |= {"stray": np.ones(1, "f"), QUERY: tensors[QUERY][:5], EMBEDDING: tensors[EMBEDDING].astype(np.int8)}
    with pytest.raises(
        BlockzooError, match=rf"(?s)Missing.*{HEAD}.*Extra.*stray.*Misshapen.*{QUERY}.*{EMBEDDING} is I8"
    ):
        blockzoo.load(tiny.edited(llama, tmp_path / "bad", tensors))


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


def test_fused_experts_are_read_and_written_apart(checkpoint, tmp_path, cli):
    apart = tiny.read_tensors(checkpoint("qwen3-moe"))
    fused = {name: tensor.numpy() for name, tensor in Oracle(checkpoint("qwen3-moe")).model.state_dict().items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in fused
    source = tiny.edited(checkpoint("qwen3-moe"), tmp_path / "fused", fused)
    tiny.assert_same_tensors(converted(cli, source, tmp_path / "out").tensors, apart)


def test_block_scaled_fp8_with_a_partial_block_and_a_prediction_layer(checkpoint, tmp_path, cli):
    rng, stored, expected = np.random.default_rng(0), {}, {}
    for name, tensor in tiny.read_tensors(checkpoint("deepseek")).items():
        stored[name] = expected[name] = tensor if "correction" in name else tensor.astype(ml_dtypes.bfloat16)
        if "_proj" in name:
            scales = rng.uniform(0.5, 2, (-(-len(tensor) // 7), -(-tensor.shape[1] // 5))).astype("f")
            stored |= {name: tensor.astype(ml_dtypes.float8_e4m3fn), f"{name}_scale_inv": scales}
            whole = np.kron(scales, np.ones((7, 5), "f"))[: len(tensor), : tensor.shape[1]]
            expected[name] = (stored[name].astype("f") * whole).astype(ml_dtypes.bfloat16)
    stored["model.layers.2.embed_tokens.weight"] = stored[EMBEDDING]
    quantization = {"quant_method": "fp8", "weight_block_size": [7, 5]}
    source = tiny.edited(checkpoint("deepseek"), tmp_path / "fp8", stored, quantization_config=quantization)
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, expected)
    assert "quantization_config" not in out.config and out.config["torch_dtype"] == "bfloat16"
    assert "multi-token-prediction" in out.err

    del stored["model.layers.0.mlp.up_proj.weight_scale_inv"]
    with pytest.raises(BlockzooError, match=r"Missing \(1\).*scale_inv"):
        blockzoo.load(tiny.edited(source, tmp_path / "no-scale", stored))


def test_damaged_folders_are_named(llama, tmp_path):
    def refused(damage, message):
        folder = shutil.copytree(llama, tmp_path / str(len(list(tmp_path.iterdir()))))
        damage(folder, sorted(folder.glob("*.safetensors")))
        with pytest.raises(BlockzooError, match=message):
            blockzoo.load(folder)

    def only_pickle(folder, _):
        for file in list(folder.glob("model*")):
            file.rename(folder / f"pytorch_{file.stem}.bin")

    def duplicate(_, files):
        safetensors.numpy.save_file(
            safetensors.numpy.load_file(files[0]) | safetensors.numpy.load_file(files[1]), files[1]
        )

    assert len(list(llama.glob("*.safetensors"))) >= 3
    refused(lambda _, files: files[1].unlink(), "lacks model-00002")
    refused(lambda _, files: files[0].write_bytes(files[0].read_bytes()[:-9]), "model-00001.*cut short")
    refused(duplicate, "stored twice, in model-00001.* and model-00002")
    refused(only_pickle, "Pickled weights")
    refused(lambda folder, _: (folder / "config.json").write_text("{"), "not valid JSON")
    refused(lambda folder, _: (folder / "config.json").unlink(), "no config.json")
    refused(lambda folder, _: tiny.edit_json(folder / shards.INDEX, weight_map={"a": "../b"}), "same folder")


@pytest.mark.parametrize(("error", "message"), [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "neither")])
def test_hub_refusals_are_explained(monkeypatch, error, message):
    def refuse(*_, **__):
        raise getattr(huggingface_hub.errors, error)("no", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(BlockzooError, match=message):
        blockzoo.load("someone/model")


def test_shards_have_an_index_and_a_new_export_leaves_no_stale_one(llama, tmp_path, monkeypatch):
    model, out = blockzoo.load(llama), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 40_000)
        blockzoo.save(model, out)
    assert len(set(tiny.read_json(out / shards.INDEX)["weight_map"].values())) >= 3
    assert_same_logits(model, out, IDS)
    blockzoo.save(model, out)
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]


def test_a_transposed_view_is_written_rightly(tmp_path):
    view = np.arange(6, dtype="f").reshape(2, 3).T
    shards.write_tensors([("x", view)], tmp_path)
    assert np.array_equal(tiny.read_tensors(tmp_path)["x"], view)


def test_other_files_are_never_replaced(llama, tmp_path, cli):
    theirs = shutil.copytree(llama, tmp_path / "theirs")
    assert "no part of a blockzoo export" in cli("convert", model=llama, output_dir=theirs).err
    assert "the model itself" in cli("convert", model=theirs, output_dir=theirs).err
    assert "not a writable folder" in cli("convert", model=llama, output_dir=theirs / "config.json/x").err
    assert {file.name: file.read_bytes() for file in theirs.iterdir()} == {
        f.name: f.read_bytes() for f in llama.iterdir()
    }


def test_a_failed_export_leaves_nothing_and_harms_nothing(llama, tmp_path):
    model = blockzoo.load(llama)
    blockzoo.save(model, tmp_path / "old")
    model.model.norm.weight[...] *= 1e6
    for name in ("old", "new"):
        with pytest.raises(BlockzooError, match="too large for float16"):
            blockzoo.save(model, tmp_path / name, dtype="float16")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "old"), tiny.read_tensors(llama))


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
    assert out.config["model_type"] == tiny.CASES[case][0] and f"Assumed: --contract {contract}" in out.err
    reference = Oracle(tmp_path / "out", block_size, contract == tiny.SHIFTED)
    (answer,) = blockzoo.generate(source, [[5, 6, 7]], max_new_tokens=9, **options)
    assert answer.token_ids == reference.generate([5, 6, 7], 9)
    tiny.assert_same_tensors(out.tensors, tiny.read_tensors(source))
    assert "fresh_mask_token" not in out.config["block_diffusion"]


def test_published_checkpoints_tune_further_and_ask_for_what_they_lack(llama, tmp_path):
    source = tiny.edited(llama, tmp_path / "source", model_type="a2d-llama")
    with pytest.raises(BlockzooError, match="--block-size"):
        blockzoo.load(source)
    blockzoo.train(source, tiny.CHATS, tmp_path / "out", block_size=2, max_steps=1, batch_size=1)
    assert blockzoo.load(tmp_path / "out").grid == (2, 0)


@pytest.mark.parametrize(("model_type", "block_size", "mask_id"), [("sdar", 4, 151669), ("Fast_dLLM_Qwen", 32, 151665)])
def test_published_defaults(checkpoint, model_type, block_size, mask_id, tmp_path, cli):
    source = tiny.edited(checkpoint("qwen2"), tmp_path / "source", model_type=model_type, vocab_size=151936)
    settings = cli("inspect", model=source, json=True).records[0]["block_diffusion"]
    assert (settings["block_size"], settings["mask_token_id"]) == (block_size, mask_id)
