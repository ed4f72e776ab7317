"""Adapters that are written by hand: where their base is, and what is refused."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tiny
from conversion import QUERY

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.export.save import convert
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.options.model import DiffusionOptions

MODULE = QUERY.removesuffix(".weight")
DOWN, UP = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"
FACTORS = {DOWN: np.full((2, 32), 0.25, "f"), UP: np.ones((32, 2), "f")}  # they add 1 to each value


def adapter(folder, base, tensors=FACTORS, **settings):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": [MODULE]}
    config["base_model_name_or_path"] = base and str(base)
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    named = {f"base_model.model.{name}": values for name, values in tensors.items()}
    safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return folder


def assert_adds(amount, source, llama):
    query = blockzoo.load(source).model.layers[0].self_attn.q_proj.weight[...]
    np.testing.assert_allclose(query, tiny.read_tensors(llama)[QUERY] + amount, atol=1e-6)


def test_a_relative_base_is_found_from_the_working_folder_or_the_adapter(llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    for name in ("base", "../base"):
        assert_adds(1, adapter(tmp_path / "adapter", name), llama)


def test_adapters_on_adapters_are_all_merged_and_a_cycle_is_refused(llama, tmp_path):
    first = adapter(tmp_path / "first", llama)
    assert_adds(2, second := adapter(tmp_path / "second", first), llama)
    with pytest.raises(BlockzooError, match="lead back to itself"):
        blockzoo.load(adapter(first, second))


def test_an_adapter_beside_weights_is_merged_into_them(llama, tmp_path, caplog):
    both = adapter(shutil.copytree(llama, tmp_path / "both"), tmp_path / "elsewhere")
    assert_adds(1, both, llama)
    assert "If they include it already" in caplog.text
    with pytest.raises(BlockzooError, match=r"lies in its base's folder.*blockzoo convert"):
        blockzoo.train(both, tiny.CHATS, tmp_path / "run", lora_rank=2)


def test_a_missing_base_is_named(tmp_path):
    for base, message in [(None, "names no base"), (tmp_path / "gone", "needs its base, .*gone")]:
        with pytest.raises(BlockzooError, match=f"(?s){message}.*Set base_model_name_or_path"):
            blockzoo.load(adapter(tmp_path / "adapter", base))


def test_an_adapter_brings_its_own_tokenizer(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "chat_template.jinja").write_text("The base's.")
    folder = adapter(tmp_path / "adapter", base)
    assert CheckpointMetadata.read(folder).files == CheckpointMetadata.read(base).files
    (folder / "tokenizer_config.json").write_text(own := '{"chat_template": "Its own."}')
    files = dict(CheckpointMetadata.read(folder).files)
    assert files.keys() == {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert files["tokenizer_config.json"] == own.encode()


def test_the_digest_follows_the_adapter_and_not_its_place(llama, tmp_path):
    sources = [llama, adapter(tmp_path / "a", llama), adapter(tmp_path / "b", llama, lora_alpha=5)]
    sources += [adapter(tmp_path / "c", llama, FACTORS | {UP: -FACTORS[UP]}), adapter(tmp_path / "moved", llama)]
    digests = [WeightReader(CheckpointMetadata.read(source)).digest() for source in sources]
    assert len(set(digests)) == 4 and digests[1] == digests[-1]


def test_merged_tensors_do_not_count_as_bfloat16(llama, tmp_path):
    convert(llama, tmp_path / "narrow", "bfloat16", DiffusionOptions())
    reader = WeightReader(CheckpointMetadata.read(adapter(tmp_path / "adapter", tmp_path / "narrow")))
    assert reader.bfloat16_names == tiny.read_tensors(llama).keys() - {QUERY}
    with pytest.raises(BlockzooError, match="holds a part of"):
        convert(tmp_path / "adapter", tmp_path / "narrow", None, DiffusionOptions())


def test_a_quantized_base_is_widened_first(llama, tmp_path):
    tensors = tiny.read_tensors(llama)
    narrow = tensors[QUERY].astype(ml_dtypes.float8_e4m3fn)
    tensors |= {QUERY: narrow, f"{QUERY}_scale_inv": np.full((1, 1), 0.3, "f")}
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = adapter(tmp_path / "adapter", tiny.edited(llama, tmp_path / "fp8", tensors, quantization_config=fp8))
    query = blockzoo.load(folder).model.layers[0].self_attn.q_proj.weight[...]
    np.testing.assert_allclose(query, 0.3 * narrow.astype("f") + 1, atol=1e-6)


def test_one_expert_may_have_an_adapter(checkpoint, tmp_path):
    base, module = checkpoint("qwen3-moe"), "model.layers.1.mlp.experts.3.up_proj"
    tensors = {f"{module}.lora_A.weight": FACTORS[DOWN], f"{module}.lora_B.weight": FACTORS[UP][:12]}
    folder = adapter(tmp_path / "adapter", base, tensors, target_modules=[module])
    after, before = (blockzoo.load(source).model.layers[1].mlp.experts.up_proj[...] for source in (folder, base))
    np.testing.assert_allclose((after - before).mean((1, 2)), np.arange(12) == 3, atol=1e-6)
    with pytest.raises(BlockzooError, match=r"changes experts.*blockzoo convert"):
        blockzoo.train(folder, tiny.CHATS, tmp_path / "run", lora_rank=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "aLoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"neutral": None, "off": False, "new_trick": 0}, "unknown setting .new_trick"),
        ({"r": 0}, "'r' in adapter_config.json cannot be 0"),
        ({"target_modules": "("}, "no regular expression"),
        ({"r": 3}, "Misshapen"),
        ({"exclude_modules": ["q_proj"]}, "Not among the config's targets"),
        ({"target_modules": ["q_proj"]}, r"missing \(1\): model.layers.1.self_attn.q_proj"),
        ({"modules_to_save": ["norm"]}, r"missing \(1\): model.norm"),
        ({"trainable_token_indices": [3]}, r"missing \(1\): model.embed_tokens"),
        ({"lora_alpha": 1e39}, "with its adapter is not finite"),
        ({"tensors": {}}, "changes no tensor"),
        ({"tensors": {DOWN: FACTORS[DOWN]}}, "one of its two factors"),
        ({"tensors": FACTORS | {"score.weight": FACTORS[UP]}}, "Matching nothing.*score.weight"),
        ({"tensors": FACTORS | {UP: FACTORS[UP].astype("i")}}, "Not a float type"),
        ({"tensors": FACTORS | {UP: FACTORS[UP] * np.nan}}, "lora_B.weight in .* is not finite"),
        ({"tensors": FACTORS | {"lm_head.weight": np.ones((300, 32), "f")}}, "without its new rows.*embed_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_refused_by_name(llama, tmp_path, settings, message):
    with pytest.raises(BlockzooError, match=message):
        convert(adapter(tmp_path / "adapter", llama, **settings), tmp_path / "out", None, DiffusionOptions())
    assert not (tmp_path / "out").exists()
