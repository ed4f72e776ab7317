"""Multimodal folders are run and trained as their text model, and exported whole."""

import shutil
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import runs
import tiny
import wrappers
from conversion import IDS, converted
from oracle import needs_torch, torch, transformers

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.models.registry import WRAPPERS

pytestmark = [needs_torch, pytest.mark.filterwarnings("ignore:::peft")]
MTP = {"mtp.fc.weight": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16), "mtp.steps": np.array([3])}


@pytest.fixture(scope="module")
def wrapped(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("wrapped")
    return cache(lambda model_type: wrappers.write(root / model_type, model_type, checkpoint))


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(IDS)).logits.numpy()


def beside_the_text(folder):
    tensors = tiny.read_tensors(folder)
    return {name: x for name, x in tensors.items() if "language_model" not in name and "lm_head" not in name}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_it_runs_as_its_text_model_and_is_copied_whole(wrapped, model_type, tmp_path, cli):
    source = wrapped(model_type)
    out = converted(cli, source, tmp_path / "out")
    stored = tiny.read_tensors(source)
    tiny.assert_same_tensors(out.tensors, stored)
    assert all(out.tensors[name].shape == x.shape for name, x in stored.items())
    assert out.config == tiny.read_json(source / "config.json")
    assert (tmp_path / "out" / wrappers.PROCESSOR).read_bytes() == (source / wrappers.PROCESSOR).read_bytes()
    np.testing.assert_allclose(blockzoo.load(source)(IDS), logits(wrappers.loaded(tmp_path / "out")), atol=1e-4)
    assert cli("inspect", model=source, json=True).records[0]["wrapper"] == model_type


@pytest.mark.parametrize("model_type", ["gemma4", "mistral3", "qwen3_5"])
def test_a_diffusion_export_keeps_the_towers_and_decodes_with_its_code(wrapped, model_type, tmp_path, cli):
    answers = []
    for name in ("hf", "stock"):
        converted(cli, wrapped(model_type), tmp_path / name, block_size=4, format=name)
        tiny.assert_same_tensors(beside_the_text(tmp_path / name), beside_the_text(wrapped(model_type)))
        loader = transformers.AutoModelForCausalLM if name == "hf" else transformers.AutoModelForImageTextToText
        model = loader.from_pretrained(tmp_path / name, trust_remote_code=True)
        answers.append(model.generate(torch.tensor(IDS[:1, :9]), max_new_tokens=7)[0, 9:].tolist())
    assert answers == 2 * [blockzoo.generate(tmp_path / "hf", IDS[:1, :9].tolist(), max_new_tokens=7)[0].token_ids]


def test_a_resumed_lora_run_exports_the_whole_model_and_an_adapter_for_it(wrapped, tmp_path):
    import peft

    source = wrapped("mistral3")
    options = {"max_steps": 3, "save_every": 1, "batch_size": 1, "learning_rate": 0.02, "lora_rank": 2}
    run = runs.stopped(source, tiny.CHATS, tmp_path / "run", at=2, **options)
    blockzoo.train(source, tiny.CHATS, run, **options)
    tiny.assert_same_tensors(beside_the_text(run), beside_the_text(source))
    assert (run / wrappers.PROCESSOR).is_file() and f"!/{wrappers.PROCESSOR}" in (run / ".gitignore").read_text()

    merged = logits(wrappers.loaded(run))
    base = wrappers.loaded(source)
    assert np.abs(merged - logits(base)).max() > 0.1
    np.testing.assert_allclose(logits(peft.PeftModel.from_pretrained(base, run / "adapter")), merged, atol=1e-4)
    np.testing.assert_allclose(blockzoo.load(run / "adapter")(IDS), merged, atol=1e-4)


def test_a_grown_vocabulary_and_a_new_type_reach_the_wrappers_config(checkpoint, tmp_path, cli):
    source = wrappers.write(tmp_path / "source", "gemma3", checkpoint, save_original_format=False)
    tiny.edit_json(source / "tokenizer_config.json", without=["mask_token"])
    tiny.byte_tokenizer((*tiny.SPECIAL, *"一二三四")).save(str(source / "tokenizer.json"))
    out = converted(cli, source, tmp_path / "out", block_size=4, format="stock", dtype="bfloat16")
    assert (out.config["text_config"]["vocab_size"], out.config["dtype"]) == (tiny.VOCAB + 1, "bfloat16")
    assert out.tensors.keys() == tiny.read_tensors(source).keys()
    tiny.assert_same_tensors(beside_the_text(tmp_path / "out"), beside_the_text(source))
    assert len(wrappers.loaded(tmp_path / "out").lm_head.weight) == tiny.VOCAB + 1


def test_prediction_layers_are_copied_with_a_note(llama, tmp_path, cli):
    source = tiny.edited(llama, tmp_path / "source", tiny.read_tensors(llama) | MTP)
    out = converted(cli, source, tmp_path / "out")
    tiny.assert_same_tensors(out.tensors, tiny.read_tensors(source))
    assert "not refitted" in out.err and "not refitted" in (tmp_path / "out/README.md").read_text()
    assert out.config["torch_dtype"] == "float32"


def test_quantized_prediction_layers_are_widened_like_the_rest(llama, tmp_path, cli):
    stored = {"mtp.fc.weight": MTP["mtp.fc.weight"].astype(ml_dtypes.float8_e4m3fn)}
    stored |= {"mtp.fc.weight_scale": np.float32([2]), "mtp.fc.input_scale": np.float32([5])}
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    out = converted(cli, tiny.edited(llama, tmp_path / "fp8", tiny.read_tensors(llama) | stored, **fp8), tmp_path / "x")
    found = {name: x for name, x in out.tensors.items() if name.startswith("mtp.")}
    tiny.assert_same_tensors(found, {"mtp.fc.weight": MTP["mtp.fc.weight"] + MTP["mtp.fc.weight"]})


def test_loading_reads_no_tower_and_saving_needs_them_unchanged(wrapped, tmp_path, monkeypatch):
    source = shutil.copytree(wrapped("mistral3"), tmp_path / "source")
    names, read = set(), shards.StoredTensor.read_unchecked
    monkeypatch.setattr(shards.StoredTensor, "read_unchecked", lambda self: names.add(self.name) or read(self))
    model = blockzoo.load(source)
    assert names and not names & beside_the_text(source).keys()

    other = tiny.read_tensors(source) | {name: x + 1 for name, x in beside_the_text(source).items()}
    shutil.rmtree(source)
    for _ in ("gone", "changed"):
        with pytest.raises(BlockzooError, match="gone or have changed"):
            blockzoo.save(model, tmp_path / "out")
        shutil.rmtree(source, ignore_errors=True)
        tiny.edited(wrapped("mistral3"), source, other)
    assert not (tmp_path / "out").exists()


def test_missing_towers_stop_a_run_before_it_reads_data(wrapped, tmp_path, cli):
    source = wrapped("mistral3")
    text = {name: x for name, x in tiny.read_tensors(source).items() if name not in beside_the_text(source)}
    stripped = tiny.edited(source, tmp_path / "stripped", text)
    for command, flags in (("train", {"data": tmp_path / "absent.jsonl"}), ("convert", {})):
        result = cli(command, model=stripped, output_dir=tmp_path / "out", **flags)
        assert result.status == 2 and "lacks the weights of the towers" in result.err
    assert not (tmp_path / "out").exists()

    tiny.edit_json(stripped / "config.json", without=["vision_config"])
    assert converted(cli, stripped, tmp_path / "out").config["architectures"] == ["Ministral3ForCausalLM"]


def test_gemma_3_keeps_the_fingerprint_that_stored_runs_hold(wrapped, tmp_path):
    """Runs hash the text model's config with the wrapper's tokens and tying, and none of the towers."""
    source = tiny.edited(wrapped("gemma3"), tmp_path / "whole", eos_token_id=[2, 7])
    text = tiny.read_json(source / "config.json")["text_config"] | {"eos_token_id": [2, 7], "tie_word_embeddings": True}
    alone = tiny.edited(source, tmp_path / "alone")
    (alone / "config.json").write_text("{}")
    tiny.edit_json(alone / "config.json", without=["dtype", "final_logit_softcapping"], **text)
    first, second = (WeightReader(CheckpointMetadata.read(folder)).digest() for folder in (source, alone))
    assert first == second


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama4", "text_config": {}, "vision_config": {}}, "model_type 'llama4', which is not supp"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "text model of the type 'mistral4'"),
        ({"model_type": "gemma4", "text_config": None}, "needs a 'text_config'"),
    ],
)
def test_a_refusal_names_the_real_cause(llama, config, cause, tmp_path):
    with pytest.raises(BlockzooError, match=cause):
        blockzoo.load(tiny.edited(llama, tmp_path / "model", **config))
