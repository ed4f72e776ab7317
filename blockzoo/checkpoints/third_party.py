"""Block-diffusion checkpoints that others have published. They hold stock weights under a model type of their own."""

from dataclasses import dataclass

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED


@dataclass(frozen=True)
class Published:
    family: str
    backbone: str
    contract: str
    block_size_key: str = "block_size"
    block_size: int | None = None  # assumed when the config has none; None means that the user must say
    mask_token_id: int | None = None  # likewise; None means the tokenizer's


PUBLISHED = {
    "sdar": Published("SDAR", "qwen3", SAME_POSITION, block_size=4, mask_token_id=151669),
    "sdar_moe": Published("SDAR", "qwen3_moe", SAME_POSITION, block_size=4, mask_token_id=151669),
    "Fast_dLLM_Qwen": Published("Fast-dLLM v2", "qwen2", SHIFTED, "bd_size", block_size=32, mask_token_id=151665),
    # dllm's fully bidirectional models have these types too, and nothing in their files tells them apart.
    "a2d-qwen3": Published("dllm", "qwen3", SAME_POSITION),
    "a2d-qwen2": Published("dllm", "qwen2", SAME_POSITION),
    "a2d-llama": Published("dllm", "llama", SAME_POSITION),
}
