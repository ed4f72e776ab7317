"""A family's own layers. `custom_generate/generate.py` gives them their block-causal mask."""

from typing import Any

import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping

from .configuration_block_diffusion import FAMILY, BlockDiffusionConfig

# transformers looks up how a file's tensors are named by the model_type. Without this, it would use random experts.
if conversions := get_checkpoint_conversion_mapping(FAMILY):
    register_checkpoint_conversion_mapping(BlockDiffusionConfig.model_type, conversions, overwrite=True)

_Causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[FAMILY]]


class BlockDiffusionLM(_Causal):  # type: ignore[misc, valid-type]
    config_class = BlockDiffusionConfig
    _supports_attention_backend = False  # or vLLM and SGLang would run these layers in their causal loop

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Loading with `trust_remote_code=True` puts the sampler in the place of this."""
        if not options.get("custom_generate"):
            raise ValueError(
                "A block-diffusion model needs its own sampler. Load it with trust_remote_code=True, from a folder "
                "that holds custom_generate/. save_pretrained leaves that out, and `blockzoo convert` writes it."
            )
        return super().generate(*arguments, **options)
