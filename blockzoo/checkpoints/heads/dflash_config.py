"""The config.json of a DFlash, DFlash 2 or DSpark head: as their authors write it, and as `speculators` does."""

import dataclasses
from typing import Any

from blockzoo.adapters.dflash import DFlashConfig
from blockzoo.checkpoints.hf_config import normalise
from blockzoo.errors import BlockzooError
from blockzoo.layers.rope import Rope
from blockzoo.models.windows import FULL, SLIDING

DFLASH = "DFlashDraftModel"
DFLASH2 = "DFlash2DraftModel"
DSPARK = "Qwen3DSparkModel"
_SPECULATORS_KEY = "speculators_model_type"
_DFLASH2_SIZES = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
# What `speculators` assumes for each of its types, where a config does not say.
_SPECULATORS_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": _DFLASH2_SIZES | {"sliding_window_non_causal": True},
    "dspark": {"sample_from_anchor": True, "markov_rank": 256},
}
# Settings that later heads have added. At any other value than these, the head computes something else.
_NEUTRAL = {
    "markov_head_type": "vanilla",
    "attention_value_scale": 1,
    "logit_scale": 1,
    "draft_ffn_type": "dense",
    "rope_is_neox_style": True,
    "is_neox_style": True,
}
# Settings that an export holds only if they differ from these.
_UNLESS = {"input_embedding_scale": None, "output_multiplier": 1, "final_logit_softcapping": None}
_SIZES = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings rms_norm_eps
    attention_bias hidden_act
"""


def is_dflash(config: dict[str, Any]) -> bool:
    """Whether the config is of a published kind of draft head, even one that `read_config` refuses."""
    names = str(config.get("architectures"))
    return _SPECULATORS_KEY in config or "dflash_config" in config or "DFlash" in names or "DSpark" in names


def read_config(config: dict[str, Any]) -> DFlashConfig:
    flat = _from_speculators(config) if _SPECULATORS_KEY in config else _from_authors(config)
    for key, neutral in _NEUTRAL.items():
        if flat.get(key) not in (None, neutral):
            raise _unsupported(f"{key} is {flat[key]!r}")
    if flat.get("draft_vocab_size") == flat.get("vocab_size"):
        flat.pop("draft_vocab_size", None)
    return DFlashConfig.from_json(normalise(flat | _attention_settings(flat), DFlashConfig))


def written_config(config: DFlashConfig, base_layers: int) -> dict[str, Any]:
    """The head's config.json in its authors' layout, which is a Qwen3 config whatever the base's family."""
    written = {name: getattr(config, name) for name in _SIZES.split()} | {
        "model_type": "qwen3",
        "num_key_value_heads": config.key_value_heads,
        "head_dim": config.head_size,
        "rope_theta": config.rope.rope_theta,
        "rope_scaling": _rope_scaling(config.rope),
        "tie_word_embeddings": False,
        "num_target_layers": base_layers,
        "block_size": config.block_size,
    }
    written |= _written_attention(config)
    if config.draft_vocab_size:
        written["draft_vocab_size"] = config.draft_vocab_size
    own = {"target_layer_ids": list(config.target_layer_ids), "mask_token_id": config.mask_token_id}
    own |= {key: getattr(config, key) for key, usual in _UNLESS.items() if getattr(config, key) != usual}
    if config.selector_rank:
        own |= {key: getattr(config, key) for key in _DFLASH2_SIZES}
        own |= {"sample_from_anchor": True} if config.sample_from_anchor else {}
        return written | {"architectures": [DFLASH2], "dflash_config": own}
    if not (config.markov_rank or config.sample_from_anchor or config.enable_confidence_head):
        return written | {"architectures": [DFLASH], "dflash_config": own}
    own |= {key: getattr(config, key) for key in ("markov_rank", "sample_from_anchor", "enable_confidence_head")}
    if config.enable_confidence_head:
        own["confidence_head_with_markov"] = config.confidence_head_with_markov
    return written | own | {"architectures": [DSPARK], "markov_head_type": "vanilla"}


def _attention_settings(flat: dict[str, Any]) -> dict[str, Any]:
    """Which layers have a window, and which are causal, from any of the spellings that engines read."""
    types = flat.get("layer_types")
    layers = flat.get("num_hidden_layers")
    is_causal = next((flat[key] for key in ("is_causal", "causal") if flat.get(key) is not None), None)
    if is_causal is None and flat.get("sliding_window_non_causal"):
        is_causal = False
    if not (isinstance(layers, int) and layers < 1000):
        return {}  # it is refused for that
    if flat.get("use_swa") and SLIDING not in str(types):
        types = [SLIDING] * layers
        is_causal = bool(is_causal)
    elif types is None and flat.get("use_sliding_window") and isinstance(first := flat.get("max_window_layers"), int):
        types = [SLIDING if index >= first else FULL for index in range(layers)]
    if SLIDING not in str(types):
        return {"is_causal": is_causal, "use_sliding_window": False}
    return {
        "is_causal": is_causal,
        "layer_types": types,
        "use_sliding_window": bool(flat.get("use_swa")) or flat.get("use_sliding_window", True),
        "sliding_window": flat.get("swa_window_size") or flat.get("sliding_window", DFlashConfig.sliding_window),
    }


def _written_attention(config: DFlashConfig) -> dict[str, Any]:
    written: dict[str, Any] = {}
    if SLIDING in (types := config.layer_types or ()):
        written |= {key: getattr(config, key) for key in ("use_sliding_window", "sliding_window")}
        written["layer_types"] = list(types)
    causal = {config.is_causal_in(index) for index in range(config.num_hidden_layers)}
    if len(causal) == 1 and (written or True in causal):  # llama.cpp does not infer it from the windows
        written["is_causal"] = True in causal
    return written


def _from_authors(config: dict[str, Any]) -> dict[str, Any]:
    if (names := config.get("architectures")) not in ([DFLASH], [DFLASH2], [DSPARK], None):
        raise _unsupported(f"'architectures' is {names!r}, and not {DFLASH}, {DFLASH2} or {DSPARK}")
    flat = {"sample_from_anchor": names == [DSPARK], "block_size": 16} | config | _object(config, "dflash_config")
    layers = flat.get("num_hidden_layers")
    base_layers = flat.get("num_target_layers")
    if "target_layer_ids" not in flat and isinstance(layers, int) and isinstance(base_layers, int) and layers < 1000:
        # The first heads name none, and spread them from layer 1 to the third from the end.
        spread = [round(1 + index * (base_layers - 4) / max(layers - 1, 1)) for index in range(layers)]
        flat["target_layer_ids"] = spread if layers > 1 else [base_layers // 2]
    return flat


def _from_speculators(config: dict[str, Any]) -> dict[str, Any]:
    """Flattens a config of the `speculators` library, which counts the embedding as layer 0."""
    if (kind := config[_SPECULATORS_KEY]) not in list(_SPECULATORS_DEFAULTS):
        raise _unsupported(f"it is a speculator of the type {kind!r}")
    defaults = {"block_size": 8, "input_embedding_scale": 1} | _SPECULATORS_DEFAULTS[kind]
    flat = defaults | config | _object(config, "transformer_layer_config")
    ids = config.get("aux_hidden_state_layer_ids")
    if not (isinstance(ids, list) and all(isinstance(index, int) and index > 0 for index in ids)):
        raise BlockzooError(f"'aux_hidden_state_layer_ids' in config.json cannot be {ids!r}. List layers from 1 on.")
    return flat | {"target_layer_ids": [index - 1 for index in ids]}


def _object(config: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise BlockzooError(f"{key!r} in config.json must be an object. Download the head again.")
    return value


def _rope_scaling(rope: Rope) -> dict[str, Any] | None:
    """The config's `rope_scaling`. Only a head that was trained on from a published one can have any."""
    if rope.rope_type == "default":
        return None
    needed = {"factor", "original_max_position_embeddings"}
    needed |= {"low_freq_factor", "high_freq_factor"} if rope.rope_type == "llama3" else set()
    plain = dataclasses.asdict(Rope(rope_theta=rope.rope_theta))
    return {key: value for key, value in dataclasses.asdict(rope).items() if key in needed or value != plain[key]}


def _unsupported(what: str) -> BlockzooError:
    return BlockzooError(f"blockzoo cannot run this head: {what}. Use a DFlash, DFlash 2 or DSpark head, or train one.")
