"""Block-diffusion checkpoints that others have published: a standard architecture under a `model_type` of their own."""

from dataclasses import dataclass

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED


@dataclass(frozen=True)
class ThirdPartyFamily:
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
