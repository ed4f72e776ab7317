"""SDAR has Qwen3's layers. `custom_generate/generate.py` gives them their block-causal mask."""

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from .configuration_sdar import SDARConfig, SDARMoeConfig

# The files hold a tensor for each expert. Without this, transformers would not find them, and use random ones.
register_checkpoint_conversion_mapping("sdar_moe", get_checkpoint_conversion_mapping("qwen3_moe"), overwrite=True)


class SDARForCausalLM(transformers.Qwen3ForCausalLM):
    config_class = SDARConfig


class SDARMoeForCausalLM(transformers.Qwen3MoeForCausalLM):
    config_class = SDARMoeConfig
