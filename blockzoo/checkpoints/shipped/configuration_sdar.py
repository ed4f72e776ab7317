"""SDAR has Qwen3's settings, under a `model_type` of its own."""

from typing import Any

import transformers


def _expose_rope_theta(config: Any) -> None:
    """transformers 5 moves it into `rope_parameters`. SGLang reads the attribute, and takes 10,000 without it."""
    if parameters := getattr(config, "rope_parameters", None):
        config.rope_theta = parameters["rope_theta"]


class SDARConfig(transformers.Qwen3Config):
    model_type = "sdar"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _expose_rope_theta(self)


class SDARMoeConfig(transformers.Qwen3MoeConfig):
    model_type = "sdar_moe"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        _expose_rope_theta(self)
