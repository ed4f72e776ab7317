"""Tiny random checkpoints, and a little data for them."""

import importlib.util
import json
import shutil
from pathlib import Path
from unittest import mock

import hybrids
import numpy as np
import safetensors.numpy
import tokenizers

import blockzoo
from blockzoo.adapters.draft_head import add_draft_head
from blockzoo.checkpoints.heads.adapter import export_draft_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.description import describe

HAS_TORCH = bool(importlib.util.find_spec("torch"))
SHIFTED, SAME_POSITION = CONTRACTS = ("shifted/seed_and_mask", "same_position/all_masked")
SPECIAL = ("<pad>", "<turn>", "<end>", "<mask>")
PAD, TURN, END, MASK = range(4)
VOCAB = 264  # four rows more than the tokenizer has
TEMPLATE = (
    "{% for message in messages %}<turn>{{ message['role'][0] }}:{{ message['content'] }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,  # large enough to tell from DeepSeek's fixed one
    "eos_token_id": END,
    "bos_token_id": None,
}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 24, "rope_theta": 500.0}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
_YARN = _STRETCHED | {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.25}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 5,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}
CASES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3}),
    "llama-tied-biased": (
        "llama",
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 1,
            "head_dim": 6,
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 12, "rope_parameters": _YARN}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"num_experts": 12, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "deepseek": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": 10, "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "deepseek-plain-q": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "norm_topk_prob": False, "rope_interleave": False, "attention_bias": True},
    ),
}
# The slower tests run on these. With `test_families.py`, they cover every kind of layer.
ONE_OF_EACH = list({model_type: case for case, (model_type, _) in CASES.items()}.values())
CORE_CASES = list(CASES)

_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_BY_LAYER_TYPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": _YARN,
}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0], "rope_theta": 90.0}
_GEMMA = {"head_dim": 6, "query_pre_attn_scalar": 11, "final_logit_softcapping": 2.0}
# Its scores are not scaled, so wider heads would make attention so sharp that rounding shows.
_GEMMA4 = {"head_dim": 4, "global_head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2.0}
CASES |= {
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 6}),
    "ministral": ("ministral", _MIXED | {"head_dim": 6}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 9}),
    "gemma3": ("gemma3_text", _MIXED | _GEMMA | {"rope_parameters": _BY_LAYER_TYPE}),
    "ministral3": ("ministral3", {"head_dim": 6, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}}),
    "gemma4-moe": (
        "gemma4_text",
        _MIXED
        | _GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 12},
    ),
    "gemma4-edge": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB, "use_double_wide_mlp": True},
    ),
    "gemma4-unified": ("gemma4_unified_text", _MIXED | _GEMMA4 | {"attention_k_eq_v": True, "attention_bias": True}),
    "phi3": (
        "phi3",
        {
            "sliding_window": 7,
            "pad_token_id": None,
            "original_max_position_embeddings": 128,
            "rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.5},
        },
    ),
    "olmo2": ("olmo2", {"pad_token_id": None}),
    "olmo3": ("olmo3", _MIXED | {"pad_token_id": None, "rope_parameters": _BY_LAYER_TYPE}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "pad_token_id": None}),
    "gpt-oss": (
        "gpt_oss",
        _MIXED
        | {
            "head_dim": 6,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 64,
            "swiglu_limit": 1.5,
        }
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
}
CASES |= hybrids.CASES
_ADAPTERS = {"rank": 2, "alpha": 4.0}


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]}


CHATS = [chat("Tea?", "Yes."), chat("Hi", "Hello!", "?", "Bye"), chat("a", "b", "cc", "dd", "e", "fff"), chat("x", "x")]


def byte_tokenizer(special=SPECIAL):
    symbols = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(symbols, range(len(symbols)), strict=True)), []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return core


def config_of(case, **changes):
    model_type, settings = CASES[case]
    return json.loads(json.dumps(_SIZES | settings | {"model_type": model_type} | changes))


def write(folder, case, by_transformers=HAS_TORCH, **changes):
    config = config_of(case, **changes)
    (_by_transformers if by_transformers else _by_ourselves)(folder, config.pop("model_type"), config)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    tokens = {"eos_token": "<end>", "mask_token": "<mask>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    return folder


def _is_scale(name):
    return "norm" in name or name.endswith(("_scalar", "scale"))


def _by_transformers(folder, model_type, config):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **config))
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():  # norms and biases too, so that ignoring one shows
        tensor.copy_(0.25 * torch.randn(tensor.shape, generator=generator) + _is_scale(name))
    model.save_pretrained(folder, max_shard_size="60KB")


def _by_ourselves(folder, model_type, config):
    """For tests that compare nothing with transformers, and for environments without torch."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    (folder / "generation_config.json").write_text("{}")
    rng, described = np.random.default_rng(1), describe(CheckpointMetadata.read(folder).build())
    tensors = {t.name: rng.normal(_is_scale(t.name), 0.25, t.shape).astype("f") for t in described}
    with mock.patch.multiple(shards, SHARD_BYTES=60_000, _METADATA={"format": "pt"}):
        shards.write_tensors(tensors, folder)


def piece_tokenizer():
    """As Llama 2's: a marked space starts a word, the text's first space is dropped, and other bytes are tokens."""
    symbols = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(symbols)}, [("▁", "a")], byte_fallback=True)
    core, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return core


def read_tensors(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in safetensors.numpy.load_file(file).items()}


def edited(source, folder, tensors=None, without=(), **config):
    """A copy of a checkpoint, with other tensors or config values, and `without` some config keys."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*") if tensors is not None else None)
    if tensors is not None:
        contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
        safetensors.numpy.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", without, **config)
    return folder


def with_head(folder, slots=3):
    add_draft_head(model := blockzoo.load(folder), slots=slots, seed=0, **_ADAPTERS)
    return model


def saved_head(model, folder):
    export_draft_head(model, folder, "float32", **_ADAPTERS)
    return folder


def edit_json(file, without=(), **changes):
    content = read_json(file) | changes
    file.write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def loaded_by_transformers(folder, **options):
    """With the family's own class, whatever model_type a block-diffusion export has."""
    import transformers

    config = transformers.PreTrainedConfig.get_config_dict(folder)[0] if Path(folder).is_dir() else {}
    if family := config.get("block_diffusion", {}).get("base_model_type"):
        settings = {key.removeprefix("base_"): x for key, x in config.items() if key not in ("model_type", "auto_map")}
        options["config"] = transformers.AutoConfig.for_model(family, **settings)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def read_json(file):
    return json.loads(file.read_text())


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_rows(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def token_ids(rows, length, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=(rows, length))


def encoded_chat(row):
    """Ids and answer spans, put together by hand from the template above."""
    core, ids, spans = byte_tokenizer(), [], []
    for message in row["messages"]:
        ids += core.encode(f"<turn>{message['role'][0]}:").ids
        start = len(ids)
        ids += [*core.encode(message["content"]).ids, END]
        if message["role"] == "assistant":
            spans.append((start, len(ids)))
        ids += core.encode("\n").ids
    return ids[: spans[-1][1]], spans


def as_flags(options):
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}") for name, value in options.items()]


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert (first[name].dtype, first[name].tobytes()) == (second[name].dtype, second[name].tobytes()), name
