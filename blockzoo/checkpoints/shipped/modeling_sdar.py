"""SDAR has Qwen3's layers. `custom_generate/generate.py` gives them their block-causal mask."""

from typing import Any

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from .configuration_sdar import SDARConfig, SDARMoeConfig

# The files hold a tensor for each expert. Without this, transformers would not find them, and use random ones.
register_checkpoint_conversion_mapping("sdar_moe", get_checkpoint_conversion_mapping("qwen3_moe"), overwrite=True)


class _NeverCausal:
    _supports_attention_backend = False  # or vLLM would run these layers in its causal loop

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Loading with `trust_remote_code=True` puts the sampler in the place of this."""
        if not options.get("custom_generate"):
            raise ValueError(
                "A block-diffusion model needs its own sampler. Load it with trust_remote_code=True, from a folder "
                "that holds custom_generate/. save_pretrained leaves that out, and `blockzoo convert` writes it."
            )
        return super().generate(*arguments, **options)  # type: ignore[misc]


class SDARForCausalLM(_NeverCausal, transformers.Qwen3ForCausalLM):
    config_class = SDARConfig


class SDARMoeForCausalLM(_NeverCausal, transformers.Qwen3MoeForCausalLM):
    config_class = SDARMoeConfig
