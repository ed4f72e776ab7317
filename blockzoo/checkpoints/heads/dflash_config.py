"""The config.json of a DFlash or DSpark head: as their authors write it, and as `speculators` does."""

import dataclasses
from typing import Any

from blockzoo.adapters.dflash import DFlashConfig
from blockzoo.checkpoints.hf_config import normalise
from blockzoo.errors import BlockzooError
from blockzoo.layers.rope import Rope

DFLASH = "DFlashDraftModel"
DSPARK = "Qwen3DSparkModel"
_SPECULATORS_KEY = "speculators_model_type"
# Settings that later heads have added. At any other value than these, the head computes something else.
_NEUTRAL = {
    "markov_head_type": "vanilla",
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "attention_value_scale": 1,
    "final_logit_softcapping": 0,
    "is_causal": False,
    "causal": False,
    "use_swa": False,
    "rope_is_neox_style": True,
}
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
    if "sliding_attention" in str(flat.get("layer_types")):
        raise _unsupported("some layers have a sliding window")
    if flat.get("draft_vocab_size") == flat.get("vocab_size"):
        flat.pop("draft_vocab_size", None)
    head = DFlashConfig.from_json(normalise(flat, DFlashConfig))
    if any(map(head.window_of, range(head.num_hidden_layers))):
        raise _unsupported("some layers have a sliding window")
    return head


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
    inputs = {"target_layer_ids": list(config.target_layer_ids), "mask_token_id": config.mask_token_id}
    if config.draft_vocab_size:
        written["draft_vocab_size"] = config.draft_vocab_size
    if not (config.markov_rank or config.sample_from_anchor):
        return written | {"architectures": [DFLASH], "dflash_config": inputs}
    markov = {"markov_rank": config.markov_rank, "markov_head_type": "vanilla", "enable_confidence_head": False}
    return written | inputs | markov | {"architectures": [DSPARK], "sample_from_anchor": config.sample_from_anchor}


def _from_authors(config: dict[str, Any]) -> dict[str, Any]:
    if (names := config.get("architectures")) not in ([DFLASH], [DSPARK], None):
        raise _unsupported(f"'architectures' is {names!r}, and not {[DFLASH]} or {[DSPARK]}")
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
    if (kind := config[_SPECULATORS_KEY]) not in ("dflash", "dspark"):
        raise _unsupported(f"it is a speculator of the type {kind!r}")
    defaults = {"sample_from_anchor": kind == "dspark", "markov_rank": 256 * (kind == "dspark"), "block_size": 8}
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
    return BlockzooError(f"blockzoo cannot run this head: {what}. Use a plain DFlash or DSpark head, or train one.")
