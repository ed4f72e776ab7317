"""Random DFlash, DFlash 2 and DSpark heads, as others store them."""

import json
import string

import numpy as np
import safetensors.numpy
import tiny

SIZES = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
LAYERS = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6, "rope_theta": 300.0}
LAYERS |= {"model_type": "qwen3", "rms_norm_eps": 1e-3}
TARGETS, BASE_LAYERS, RANK = [0, 2], 4, 5
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 16}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 6}


def tensors(markov=False, draft_vocab=None, confidence=False, selector=False):
    shapes = {"fc": (32, 64), "hidden_norm": (32,), "norm": (32,)}
    in_layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    in_layer |= {"mlp.gate_proj": (24, 32), "mlp.up_proj": (24, 32), "mlp.down_proj": (32, 24)}
    attention = {"q_proj": (24, 32), "k_proj": (12, 32), "v_proj": (12, 32), "o_proj": (32, 24)}
    in_layer |= {f"self_attn.{name}": x for name, x in (attention | {"q_norm": (6,), "k_norm": (6,)}).items()}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in in_layer.items()}
    if markov:
        shapes |= {
            "markov_head.markov_w1": (tiny.VOCAB, RANK),
            "markov_head.markov_w2": (draft_vocab or tiny.VOCAB, RANK),
        }
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
    if confidence:
        shapes |= {"confidence_head.proj.weight": (1, 32 + RANK), "confidence_head.proj.bias": (1,)}
    if selector:
        for place in (f"layers.{index}.{name}_conv" for index in range(2) for name in ("attention", "mlp")):
            shapes |= {f"{place}.base_kernel": (2, 3, 32), f"{place}.kernel_projection.weight": (24, 32)}
        shapes |= {f"candidate_selector.{name}_codebook": (tiny.VOCAB, RANK) for name in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = RANK, 32
    rng = np.random.default_rng(2)
    return {name: rng.normal("norm" in name, 0.25, shape).astype("f") for name, shape in shapes.items()}


def write(folder, config, values):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(values, folder / "model.safetensors", {"format": "pt"})
    return folder


def dflash_config(**changes):
    own = {"target_layer_ids": TARGETS, "mask_token_id": tiny.MASK}
    config = {"architectures": ["DFlashDraftModel"], "num_target_layers": BASE_LAYERS, "block_size": 4}
    return LAYERS | config | {"dflash_config": own} | changes


def dflash2_config(**changes):
    own = dflash_config()["dflash_config"] | DFLASH2
    return dflash_config(architectures=["DFlash2DraftModel"], dflash_config=own) | changes


def dspark_config(**changes):
    config = {"architectures": ["Qwen3DSparkModel"], "block_size": 3, "markov_head_type": "vanilla"}
    return LAYERS | config | {"markov_rank": RANK, "target_layer_ids": TARGETS, "mask_token_id": tiny.MASK} | changes


def speculators_config(kind, **changes):
    layers = {key: value for key, value in LAYERS.items() if key != "rope_theta"}
    layers["rope_parameters"] = {"rope_type": "default", "rope_theta": LAYERS["rope_theta"]}
    config = {"speculators_model_type": kind, "transformer_layer_config": layers, "draft_vocab_size": tiny.VOCAB}
    config |= {"aux_hidden_state_layer_ids": [index + 1 for index in TARGETS], "mask_token_id": tiny.MASK}
    own = {"dspark": {"block_size": 3, "markov_rank": RANK}, "dflash2": DFLASH2}.get(kind, {})
    return config | {"block_size": 4} | own | changes


def write_base(folder, case, by_transformers=tiny.HAS_TORCH):
    """A base that writes only letters, so that its answers are the same tokens when they are read as data."""
    raw = tiny.write(folder / "raw", case, by_transformers, num_hidden_layers=BASE_LAYERS)
    values, letters = tiny.read_tensors(raw), tiny.byte_tokenizer().encode(string.ascii_letters).ids
    output = values["lm_head.weight"] * np.isin(np.arange(tiny.VOCAB), letters)[:, None]
    return tiny.edited(raw, folder / "base", values | {"lm_head.weight": output})
