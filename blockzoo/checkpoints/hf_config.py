"""config.json as transformers 4 and transformers 5 write it.

Both are read. The older form is the one that is kept and exported, since every version of transformers reads it.
"""

import dataclasses
from typing import Any

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED
from blockzoo.contracts.settings import BASE_TYPE_KEY, CONFIG_KEY
from blockzoo.models.config import RENAMED_FIELDS, DecoderConfig

# Without trust_remote_code, AutoTokenizer reads a config of an unknown type with transformers' base class. That crashes
# on a rope_scaling such as Llama 3's, so the config has it under this name.
BASE_SCALING_KEY = "base_rope_scaling"
# These describe the source's code, storage and place, not an export's.
UNEXPORTED_KEYS = ("auto_map", "attn_implementation", "quantization_config", "_name_or_path", "name_or_path")


@dataclasses.dataclass(frozen=True)
class ThirdPartyFamily:
    """Block-diffusion checkpoints that others publish: a standard architecture under a `model_type` of their own."""

    family: str
    backbone: str  # the `model_type` of the architecture that the weights load into
    contract: str
    block_size_key: str = "block_size"  # where config.json records the block size
    block_size: int | None = None  # assumed when the config has none; if None, the user must give --block-size
    mask_token_id: int | None = None  # assumed when the config has none; if None, the tokenizer's is used


THIRD_PARTY = {
    "sdar": ThirdPartyFamily("SDAR", "qwen3", SAME_POSITION, block_size=4, mask_token_id=151669),
    "sdar_moe": ThirdPartyFamily("SDAR", "qwen3_moe", SAME_POSITION, block_size=4, mask_token_id=151669),
    "Fast_dLLM_Qwen": ThirdPartyFamily(
        "Fast-dLLM v2", "qwen2", SHIFTED, "bd_size", block_size=32, mask_token_id=151665
    ),
    # dllm's fully bidirectional models have these types too, and nothing in their files tells them apart.
    "a2d-qwen3": ThirdPartyFamily("dllm", "qwen3", SAME_POSITION),
    "a2d-qwen2": ThirdPartyFamily("dllm", "qwen2", SAME_POSITION),
    "a2d-llama": ThirdPartyFamily("dllm", "llama", SAME_POSITION),
}


def as_its_family(config: dict[str, Any]) -> dict[str, Any]:
    """The config of an export with a model_type of its own, as the family would have it. Any other stays as it is."""
    if not (isinstance(record := config.get(CONFIG_KEY), dict) and BASE_TYPE_KEY in record):
        return config
    renamed = {"rope_scaling" if key == BASE_SCALING_KEY else key: value for key, value in config.items()}
    return renamed | {"model_type": record[BASE_TYPE_KEY]}


def normalise(config: dict[str, Any], family: type[DecoderConfig]) -> dict[str, Any]:
    """The config in the form of transformers 4."""
    config = dict(config)
    fields = {field.name for field in dataclasses.fields(family)}
    renamed = {new: old if old in fields else new for new, old in RENAMED_FIELDS.items()}
    for new, old in {"dtype": "torch_dtype", **renamed}.items():
        if (value := config.pop(new, None)) is not None:
            config[old] = value
    return family.read_json(config)


def as_digested(config: dict[str, Any]) -> dict[str, Any]:
    """The config as a run of format 1 hashes it: with the older name of every field, whatever the family."""
    return {RENAMED_FIELDS.get(key, key): value for key, value in config.items()}
