"""A family's own settings, under a `model_type` that no engine takes for a causal model."""

import transformers

FAMILY = "llama"  # blockzoo sets this when it exports a model


class BlockDiffusionConfig(transformers.CONFIG_MAPPING[FAMILY]):
    model_type = f"block_diffusion_{FAMILY}"
