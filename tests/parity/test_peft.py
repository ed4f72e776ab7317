"""Adapters in both directions, against peft itself."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import tiny
import wrappers
from flax import nnx

import blockzoo
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.export.save import convert
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.layers.moe import RouterState
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.sharding.parameters import named_variables
from blockzoo.training.config import resolve_task
from blockzoo.training.setup import ModelSetup

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
pytestmark = pytest.mark.filterwarnings("ignore:::peft")

TOLERANCE = {"atol": 1e-4, "rtol": 0}
TIED, TABLES, GROWN = "llama-tied-biased", ["embed_tokens", "lm_head"], tiny.VOCAB + 2
DIFFUSION = {"objective": "block_diffusion"}


@pytest.fixture(scope="module")
def base(checkpoint, tmp_path_factory):
    """Also "<model_type>+towers", which is multimodal, and "<case>+full", with no row to spare for a mask."""
    root = tmp_path_factory.mktemp("bases")

    def folder_of(case):
        folder = root / case
        if case.endswith("+towers") and not folder.exists():
            wrappers.write(folder, case.removesuffix("+towers"), checkpoint)
        elif case.endswith("+full") and not folder.exists():
            tiny.write(folder, case.removesuffix("+full"), vocab_size=tiny.VOCAB - 4)
            tiny.edit_json(folder / "tokenizer_config.json", without=["mask_token"])
        elif case == "stored-head" and not folder.exists():
            tiny.edited(checkpoint("llama"), folder, tie_word_embeddings=True)
        return folder if folder.exists() else checkpoint(case)

    return folder_of


def stock(folder, rows=None):
    model = tiny.loaded_by_transformers(folder, dtype=torch.float32)
    if rows and rows != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)
    return model


def ids_for(rows):
    """With every mask token that the tests use, and the last row."""
    return np.concatenate([tiny.token_ids(2, 12) % rows, [[tiny.MASK, rows - 1], [rows - 2, 5]]], axis=1)


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(ids_for(model.config.get_text_config().vocab_size))).logits.numpy()


def made_by_peft(base, folder, rows=None, **settings):
    """An adapter whose trained tensors are all random. Returns the logits of peft, once it has loaded that again."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj"], **settings})
    model = peft.get_peft_model(stock(base, rows), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    model.save_pretrained(folder)
    return logits(peft.PeftModel.from_pretrained(stock(base, rows), folder))


def merged_by_us(source, folder, dtype=None):
    convert(source, folder, dtype, DiffusionOptions())
    return folder


def exported(source, folder, **options):
    """The export of a LoRA run, with random values in place of training."""
    task = resolve_task(source, Keywords({"lora_rank": 2, **options}, *TRAINING_GROUPS))
    model, rng = ModelSetup(task).model(), np.random.default_rng(len(folder.name))
    trained = nnx.Any(Adapter, RouterState) if options.get("router_bias_rate") else Adapter
    for variable in named_variables(model, trained).values():
        variable[...] = np.asarray(variable[...]) + rng.normal(0, 0.1, variable.shape).astype("f")
    task.objective.export(model, folder, task.options)
    return folder


def assert_adapter_is_the_export(run, base):
    merged = stock(run)
    adapted = peft.PeftModel.from_pretrained(stock(base, merged.config.get_text_config().vocab_size), run / "adapter")
    if settings := CheckpointMetadata.read(run).self_draft:  # only blockzoo reads the row of a joint model's mask
        assert "trainable_token" not in (run / "adapter/adapter_config.json").read_text()
        assert all(".lora_" in name for name in safetensors.numpy.load_file(run / "adapter/adapter_model.safetensors"))
        for table in ("get_input_embeddings", "get_output_embeddings"):
            ours, theirs = (getattr(model, table)().weight.data for model in (merged, adapted))
            theirs[settings.mask_token_id] = ours[settings.mask_token_id]
    np.testing.assert_allclose(logits(adapted), logits(merged), **TOLERANCE)

    back = merged_by_us(run / "adapter", run.with_name("back"))
    ours, expected = tiny.read_tensors(back), tiny.read_tensors(run)
    assert ours.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-6, rtol=0, err_msg=name)
    first, second = CheckpointMetadata.read(back), CheckpointMetadata.read(run)
    assert (first.json, first.files, first.masking) == (second.json, second.files, second.masking)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"lora_targets": "v_proj,layers.1.mlp.up_proj", "lora_alpha": 2.5}),
        ("llama", DIFFUSION),
        (TIED, {"objective": "joint"}),
        ("llama+full", {"objective": "joint"}),
        ("qwen2+full", DIFFUSION),
        ("stored-head", DIFFUSION),
        ("qwen3-moe", DIFFUSION),
        ("deepseek", {"router_bias_rate": 0.01}),
        ("gemma4+towers", DIFFUSION),
        ("gemma4-moe", DIFFUSION),
        ("nemotron-h", DIFFUSION),
    ],
    ids=str,
)
def test_peft_loads_our_adapter(base, tmp_path, case, options):
    assert_adapter_is_the_export(exported(base(case), tmp_path / "run", **options), base(case))


def test_a_trained_adapter_has_the_same_logits_in_peft(llama, tmp_path):
    blockzoo.train(llama, tiny.CHATS, tmp_path, max_steps=2, batch_size=1, lora_rank=2, learning_rate=0.02)
    theirs = logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"))
    np.testing.assert_allclose(blockzoo.load(tmp_path)(ids_for(tiny.VOCAB)), theirs, **TOLERANCE)
    assert np.abs(theirs - logits(stock(llama))).max() > 0.1


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "modules_to_save": ["norm"]}),
        (TIED, {"target_modules": ["q_proj", "embed_tokens"], "bias": "lora_only"}),
        (TIED, {"rows": GROWN, "bias": "all"}),
        ("llama+full", None),
    ],
    ids=str,
)
def test_a_run_from_an_adapter_writes_one_that_holds_both(base, tmp_path, case, settings):
    if settings is None:
        exported(base(case), tmp_path / "first", no_merge=True, **DIFFUSION)
    else:
        made_by_peft(base(case), tmp_path / "first", **settings)
    targets = "all-linear" if settings is None else "q_proj,v_proj"
    run = exported(tmp_path / "first", tmp_path / "run", lora_targets=targets, **DIFFUSION)
    shutil.rmtree(tmp_path / "first")
    assert_adapter_is_the_export(run, base(case))


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "exclude_modules": ["o_proj"]}),
        (
            "llama",
            {
                "target_modules": r".*\.(q|v|down)_proj",
                "rank_pattern": {"1.self_attn.q_proj": 5, "down_proj": 3},
                "alpha_pattern": {r"^model\.layers\.0.*": 3},
            },
        ),
        ("llama", {"target_modules": ["k_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]}),
        ("llama", {"modules_to_save": [*TABLES, "input_layernorm", "mlp"], "rows": GROWN}),
        ("llama", {"target_modules": TABLES}),
        ("llama", {"rows": tiny.VOCAB - 3}),
        ("llama", {"trainable_token_indices": [GROWN - 1, 3], "rows": GROWN}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7, 5]}}),
        (TIED, {"bias": "all"}),
        (TIED, {"modules_to_save": ["lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "rows": GROWN}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ["embed_tokens"]}),
        (TIED, {"target_modules": ["lm_head"], "rows": GROWN}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"trainable_token_indices": [GROWN - 1, 3], "rows": GROWN}),
        (TIED, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7, 5]}}),
        ("stored-head", {"trainable_token_indices": [3]}),
        ("deepseek", {"target_modules": ["kv_b_proj"], "modules_to_save": ["gate", "experts"]}),
        (
            "gemma3+towers",
            {"target_modules": ["q_proj", "embed_tokens"], "layers_to_transform": 1, "layers_pattern": "layers"},
        ),
        ("gemma3+towers", {"target_modules": r"model\.language_model\..*\.(v_proj|embed_tokens)|.*embed_tokens"}),
    ],
    ids=str,
)
def test_we_load_the_adapter_of_peft(base, tmp_path, case, settings):
    expected = made_by_peft(base(case), tmp_path / "adapter", **settings)
    merged = stock(merged_by_us(tmp_path / "adapter", tmp_path / "merged"))
    np.testing.assert_allclose(logits(merged), expected, **TOLERANCE)
    if settings.get("ensure_weight_tying"):
        assert merged.config.tie_word_embeddings


def test_a_bfloat16_base_is_merged_without_rounding(llama, tmp_path):
    narrow = merged_by_us(llama, tmp_path / "narrow", "bfloat16")
    expected = made_by_peft(narrow, tmp_path / "adapter", target_modules="all-linear")
    for dtype in (None, "float32"):
        np.testing.assert_allclose(
            blockzoo.load(tmp_path / "adapter", dtype)(ids_for(tiny.VOCAB)), expected, **TOLERANCE
        )


def test_parity_compares_with_peft(llama, tmp_path):
    made_by_peft(llama, tmp_path, modules_to_save=["lm_head"])
    assert blockzoo.parity(tmp_path)


@pytest.mark.parametrize(
    ("case", "settings", "name"),
    [("llama", {"use_dora": True}, "DoRA"), ("qwen3-moe", {"target_modules": "all-linear"}, "target_parameters")],
)
def test_what_peft_writes_and_we_do_not_read_is_named(base, tmp_path, case, settings, name):
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], **settings})
    peft.get_peft_model(stock(base(case)), config).save_pretrained(tmp_path)
    with pytest.raises(blockzoo.BlockzooError, match=name):
        blockzoo.load(tmp_path)
