import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tiny
from conversion import EMBEDDING, HEAD, QUERY, converted

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.tensors import shards


def test_all_faulty_tensors_are_reported_at_once(llama, tmp_path):
    tensors = tiny.read_tensors(llama)
    del tensors[HEAD]  # untied, so it is needed
    tensors |= {"stray": np.ones(1, "f"), QUERY: tensors[QUERY][:5], EMBEDDING: tensors[EMBEDDING].astype(np.int8)}
    with pytest.raises(
        BlockzooError, match=rf"(?s)Missing.*{HEAD}.*Extra.*stray.*Misshapen.*{QUERY}.*{EMBEDDING} is I8"
    ):
        blockzoo.load(tiny.edited(llama, tmp_path / "bad", tensors))


def compressed(*weights):
    groups = {f"group_{index}": {"weights": x} for index, x in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


BLOCKS = {"strategy": "block", "block_structure": [7, 5]}
ROWS = {"strategy": "channel", "block_structure": None}


@pytest.mark.parametrize(
    ("weights", "message"), [([BLOCKS, ROWS], "only some by blocks"), ([{"strategy": "block"}], "must be two sizes")]
)
def test_fp8_without_one_block_size_is_refused(llama, weights, message, tmp_path):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.load(tiny.edited(llama, tmp_path / "fp8", quantization_config=compressed(*weights)))


@pytest.mark.parametrize(
    ("quantization", "scale"),
    [({"quant_method": "fp8", "weight_block_size": [7, 5]}, "scale_inv"), (compressed(BLOCKS, BLOCKS), "scale")],
)
def test_block_scaled_fp8_with_a_partial_block_and_a_prediction_layer(checkpoint, quantization, scale, tmp_path, cli):
    rng, stored, expected = np.random.default_rng(0), {}, {}
    for name, tensor in tiny.read_tensors(checkpoint("deepseek")).items():
        stored[name] = expected[name] = tensor if "correction" in name else tensor.astype(ml_dtypes.bfloat16)
        if "_proj" in name:
            scales = rng.uniform(0.5, 2, (-(-len(tensor) // 7), -(-tensor.shape[1] // 5))).astype("f")
            stored |= {name: tensor.astype(ml_dtypes.float8_e4m3fn), f"{name}_{scale}": scales}
            whole = np.kron(scales, np.ones((7, 5), "f"))[: len(tensor), : tensor.shape[1]]
            expected[name] = (stored[name].astype("f") * whole).astype(ml_dtypes.bfloat16)
    stored["model.layers.2.embed_tokens.weight"] = stored[EMBEDDING]
    source = tiny.edited(checkpoint("deepseek"), tmp_path / "fp8", stored, quantization_config=quantization)
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, expected)
    assert "quantization_config" not in out.config and out.config["torch_dtype"] == "bfloat16"
    assert "multi-token-prediction" in out.err

    del stored[f"model.layers.0.mlp.up_proj.weight_{scale}"]
    with pytest.raises(BlockzooError, match=rf"Missing \(1\).*{scale}"):
        blockzoo.load(tiny.edited(source, tmp_path / "no-scale", stored))


@pytest.mark.parametrize(
    ("quantization", "scale", "by_row", "unused"),
    [
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", False, "activation_scale"),
        (compressed(ROWS), "weight_scale", True, "input_scale"),
        ({"quant_algo": "FP8"}, "weight_scale", False, "k_scale"),
    ],
)
def test_fp8_with_a_scale_for_each_matrix_or_row(llama, quantization, scale, by_row, unused, tmp_path, cli):
    rng, stored, expected = np.random.default_rng(0), tiny.read_tensors(llama), tiny.read_tensors(llama)
    for name in [name for name in stored if "_proj" in name]:
        scales = np.asarray(rng.uniform(0.5, 2, (len(stored[name]), 1) if by_row else ()), "f")
        stored[name] = stored[name].astype(ml_dtypes.float8_e4m3fn)
        stored |= {name.replace("weight", scale): scales, name.replace("weight", unused): np.ones((), "f")}
        expected[name] = (stored[name].astype("f") * scales).astype(ml_dtypes.bfloat16)
    source = tiny.edited(llama, tmp_path / "fp8", stored)
    if "quant_algo" in quantization:
        (source / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    else:
        tiny.edit_json(source / "config.json", quantization_config=quantization)
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, expected)
    assert "quantization_config" not in out.config and unused in out.err

    tiled = stored | {QUERY.replace("weight", scale): np.ones((2, 2), "f")}
    with pytest.raises(BlockzooError, match=r"Misshapen.*q_proj"):
        blockzoo.load(tiny.edited(source, tmp_path / "tiled", tiled))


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


def test_a_tied_matrix_may_be_stored_as_the_head_alone(checkpoint, tmp_path, cli):
    tensors = tiny.read_tensors(checkpoint("qwen2"))
    renamed = {HEAD if name == EMBEDDING else name: tensor for name, tensor in tensors.items()}
    source = tiny.edited(checkpoint("qwen2"), tmp_path / "source", renamed)
    tiny.assert_same_tensors(converted(cli, source, tmp_path / "out").tensors, tensors)
    tiny.edit_json(source / "config.json", tie_word_embeddings=False)
    with pytest.raises(BlockzooError, match=f"Missing.*{EMBEDDING}"):
        blockzoo.load(source)


@pytest.mark.parametrize("stale", ["*index*", "model-*", "model*", "a damaged index"])
def test_a_whole_file_beats_what_an_earlier_save_left(llama, tmp_path, cli, stale):
    tensors = {name: -tensor for name, tensor in tiny.read_tensors(llama).items()}
    source = tiny.edited(llama, tmp_path / "source", tensors)
    left = [shutil.copy(file, source / file.name) for file in llama.glob(stale)]
    if not left:
        left = [source / shards.INDEX]
        left[0].write_text("{")
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, tensors)
    assert all(file.name in out.err.partition("Not read")[2] for file in left)


def test_an_index_may_list_a_shard_under_the_name_of_a_whole_file(llama, tmp_path, cli):
    source = shutil.copytree(llama, tmp_path / "source")
    first, index = min(source.glob("*.safetensors")), source / shards.INDEX
    first.rename(source / shards.SINGLE)
    index.write_text(index.read_text().replace(first.name, shards.SINGLE))
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, tiny.read_tensors(llama))
    assert "Not read" not in out.err


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_a_part_of_an_adapter_is_never_ignored(llama, tmp_path, name):
    message = "holds no adapter_model.safetensors" if name.endswith("json") else f"{name}. without its adapter_config"
    for folder in (shutil.copytree(llama, tmp_path / "both"), tmp_path):
        (folder / name).write_text('{"peft_type": "LORA"}')
        with pytest.raises(BlockzooError, match=message):
            blockzoo.load(folder)


def test_what_is_no_model_is_refused_with_what_to_pass(llama, tmp_path):
    model = blockzoo.load(llama)
    for function in (blockzoo.load, blockzoo.check, blockzoo.to_block_diffusion, lambda x: blockzoo.save(x, tmp_path)):
        for wrong in (None, 123, b"folder", [llama], model.config, "A prompt. " * 99, "~no one/model"):
            with pytest.raises(BlockzooError, match=r"blockzoo\.load returned|Pass a folder"):
                function(wrong)
    with pytest.raises(BlockzooError, match=r"to_block_diffusion\(blockzoo.load"):
        blockzoo.to_block_diffusion(llama)
    with pytest.raises(BlockzooError, match="differ in length"):
        model([[1, 2], [3]])
