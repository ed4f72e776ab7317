"""A family's own settings, under a `model_type` that no engine takes for a causal model."""

from typing import Any

import transformers

FAMILY = "llama"  # blockzoo sets this when it exports a model


class BlockDiffusionConfig(transformers.CONFIG_MAPPING[FAMILY]):
    model_type = f"block_diffusion_{FAMILY}"

    def __init__(self, **settings: Any) -> None:
        if "base_rope_scaling" in settings:  # under its own name, it breaks AutoTokenizer without trust_remote_code
            settings["rope_scaling"] = settings.pop("base_rope_scaling")
        super().__init__(**settings)
