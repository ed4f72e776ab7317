"""What an export holds for other engines, besides its weights: its config's names, and the code that they run.

blockzoo only copies the files in `shipped/`. It never imports them, nor any code from a checkpoint.
"""

import json
import logging
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any, NamedTuple

from blockzoo.checkpoints.export.card import OWN_TYPE_ENGINES, STOCK_ENGINES, sdar_engines
from blockzoo.checkpoints.hf_config import BASE_SCALING_KEY, THIRD_PARTY
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import BASE_TYPE_KEY, CONFIG_KEY, grid_of
from blockzoo.errors import BlockzooError
from blockzoo.options.types import ExportFormat

log = logging.getLogger(__name__)

SAMPLER = "custom_generate/generate.py"
_SDAR_CODE = ("configuration_sdar.py", "modeling_sdar.py")
_OWN_CODE = ("configuration_block_diffusion.py", "modeling_block_diffusion.py")
CODE_FILES = (SAMPLER, *_OWN_CODE, *_SDAR_CODE)
# For each family: the model_type, and the prefix of its classes.
_SDAR_TYPES = {"qwen3": ("sdar", "SDAR"), "qwen3_moe": ("sdar_moe", "SDARMoe")}


class Layout(NamedTuple):
    config: dict[str, Any]  # replaces keys of the checkpoint's own
    code: dict[str, str]  # by relative name
    card: str  # what the model card says of other engines
    renamed: Mapping[str, str] = {}  # keys of the config


def default_layout(metadata: CheckpointMetadata) -> Layout:
    """The default layout. A block-diffusion model gets its own model_type, so that causal engines refuse it."""
    if metadata.diffusion is None:
        return stock_layout(metadata)
    family, _ = metadata.exported_type
    config = {
        "model_type": f"block_diffusion_{family}",
        "architectures": ["BlockDiffusionLM"],
        "auto_map": {
            "AutoConfig": "configuration_block_diffusion.BlockDiffusionConfig",
            "AutoModelForCausalLM": "modeling_block_diffusion.BlockDiffusionLM",
        },
        CONFIG_KEY: metadata.diffusion.to_record() | {BASE_TYPE_KEY: family},
    }
    code = {
        name: _shipped(name).replace('\nFAMILY = "llama"', f"\nFAMILY = {json.dumps(family)}") for name in _OWN_CODE
    }
    if metadata.wrapper:
        code = {name: text.replace("FOR_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_") for name, text in code.items()}
    renamed = {"rope_scaling": BASE_SCALING_KEY} if metadata.json.get("rope_scaling") else {}
    return Layout(config, code | {SAMPLER: _sampler(metadata)}, OWN_TYPE_ENGINES, renamed)


def stock_layout(metadata: CheckpointMetadata) -> Layout:
    code = {SAMPLER: _sampler(metadata)} if metadata.diffusion else {}
    _, class_name = metadata.exported_type
    return Layout({"architectures": [class_name]}, code, STOCK_ENGINES if metadata.diffusion else "")


def sdar_layout(metadata: CheckpointMetadata) -> Layout:
    """SDAR's layout, which SGLang and LMDeploy serve. A model that needs another way of decoding is refused."""
    family = metadata.architecture.model_type
    settings = metadata.diffusion
    sdar = THIRD_PARTY["sdar"]
    flags = (
        f"--objective block_diffusion --contract {sdar.contract} --context clean --mask-token-id {sdar.mask_token_id}"
    )
    if family not in _SDAR_TYPES:
        raise BlockzooError(
            f"--format sdar is for Qwen3's layers, and {metadata.source} is a {family} model, which SGLang and "
            f"LMDeploy would run wrongly. Leave the flag out, or train a Qwen3 model with {flags}."
        )
    if settings is None or (settings.contract, settings.context) != (sdar.contract, "clean"):
        kind = f"has {settings.contract} with a {settings.context} context" if settings else "is causal"
        raise BlockzooError(
            f"{metadata.source} {kind}, so SGLang and LMDeploy would run it wrongly as SDAR. Train it with {flags}."
        )
    if settings.mask_token_id != sdar.mask_token_id:
        log.warning(
            "The mask token is %d, and SGLang and LMDeploy take %d whatever the config says. They will decode wrongly "
            "unless you change that in their code, or train with --mask-token-id %d.",
            *(settings.mask_token_id, sdar.mask_token_id, sdar.mask_token_id),
        )
    if settings.block_size != sdar.block_size:
        log.warning(
            "The block size is %d, and SGLang assumes %d. Give it a --dllm-algorithm-config with `block_size: %d`.",
            *(settings.block_size, sdar.block_size, settings.block_size),
        )
    model_type, prefix = _SDAR_TYPES[family]
    config = {
        "model_type": model_type,
        "architectures": [f"{prefix}ForCausalLM"],
        "auto_map": {
            "AutoConfig": f"configuration_sdar.{prefix}Config",
            "AutoModelForCausalLM": f"modeling_sdar.{prefix}ForCausalLM",
        },
        "block_size": settings.block_size,
        "mask_token_id": settings.mask_token_id,
        "rope_theta": metadata.config.rope.rope_theta,  # without it, SGLang silently takes 10,000
    }
    return Layout(
        config, {SAMPLER: _sampler(metadata)} | {name: _shipped(name) for name in _SDAR_CODE}, sdar_engines(settings)
    )


LAYOUTS: dict[ExportFormat, Callable[[CheckpointMetadata], Layout]] = {
    "hf": default_layout,
    "stock": stock_layout,
    "sdar": sdar_layout,
}


def _sampler(metadata: CheckpointMetadata) -> str:
    """The sampler's code, with the offset, sliding windows and stop ids filled in, which `transformers` cannot know."""
    stop_ids = sorted(map(int, metadata.tokenizer.stop_ids)) if metadata.has_tokenizer else []
    code = _shipped("generate.py").replace("\nOFFSET = 0", f"\nOFFSET = {grid_of(metadata.diffusion).offset:d}")
    windows = [metadata.config.window_of(index) for index in range(metadata.config.num_hidden_layers)]
    code = code.replace(
        "\nWINDOWS: list[Any] = [None]", f"\nWINDOWS: list[Any] = {windows if any(windows) else [None]}"
    )
    return code.replace("\nSTOP_IDS: list[int] = []", f"\nSTOP_IDS: list[int] = {stop_ids}")


def _shipped(name: str) -> str:
    return (resources.files("blockzoo.checkpoints") / "shipped" / name).read_text(encoding="utf-8")
