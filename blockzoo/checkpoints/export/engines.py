"""The commands that serve a model with a DFlash or DSpark head in other engines, for the families that those take."""

import json
import shlex

# Read from the engines' sources: these families do not hand their layers' outputs to a head.
_GEMMA_AND_MIXTRAL = {"gemma3", "gemma3_text", "mixtral"}
_TAKES_NO_HEAD = {"vLLM": _GEMMA_AND_MIXTRAL, "SGLang": _GEMMA_AND_MIXTRAL | {"qwen2", "olmo2", "olmo3", "smollm3"}}
# Likewise: these run such a head, but not with a vocabulary of its own.
NEED_ALL_TOKENS = {
    "dspark": ["SGLang"],
    "dflash": ["SGLang", "llama.cpp", "the dflash package"],
    "dflash2": ["vLLM", "SGLang", "llama.cpp", "the dflash package"],
}


def engines_without_heads(model_type: str) -> list[str]:
    return [engine for engine, families in _TAKES_NO_HEAD.items() if model_type in families]


def serving_commands(
    model_type: str, model: str, head: str, head_type: str, drafts: int, *, drafts_all_tokens: bool
) -> dict[str, str]:
    """Shell commands by engine, for those that run this head. `model` and `head` are folders."""
    unable = [*engines_without_heads(model_type), *(() if drafts_all_tokens else NEED_ALL_TOKENS[head_type])]
    kind = head_type.removesuffix("2")  # engines tell DFlash 2 by its config
    speculation = shlex.quote(json.dumps({"method": kind, "model": head, "num_speculative_tokens": drafts}))
    model = shlex.quote(model)
    head = shlex.quote(head)
    commands = {
        "vLLM": f"vllm serve {model} --speculative-config {speculation}",
        "SGLang": f"python -m sglang.launch_server --model-path {model} --speculative-algorithm {kind.upper()} "
        f"--speculative-draft-model-path {head}",
        "llama.cpp": f"python convert_hf_to_gguf.py {model} --outtype q8_0 --outfile model.gguf\n"
        f"python convert_hf_to_gguf.py {head} --target-model-dir {model} --outtype q8_0 --outfile head.gguf\n"
        f"llama-server -m model.gguf -md head.gguf --spec-type draft-{kind} --spec-draft-n-max {drafts}",
    }
    return {engine: text for engine, text in commands.items() if engine not in unable}
