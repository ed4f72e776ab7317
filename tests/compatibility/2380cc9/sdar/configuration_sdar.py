"""SDAR has Qwen3's settings, under a `model_type` of its own."""

import transformers


class SDARConfig(transformers.Qwen3Config):
    model_type = "sdar"


class SDARMoeConfig(transformers.Qwen3MoeConfig):
    model_type = "sdar_moe"
