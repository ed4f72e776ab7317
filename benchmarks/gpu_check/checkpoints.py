"""Random checkpoints, and generated text for them."""

import json
import random

import tokenizers

_SHARED = {"tie_word_embeddings": True, "max_position_embeddings": 4096, "eos_token_id": 0, "head_dim": 128}
_SHARED |= {"vocab_size": 151936, "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
CONFIGS = {
    "dense": _SHARED | {"model_type": "qwen3", "num_hidden_layers": 28, "intermediate_size": 6144},  # Qwen3-1.7B
    "moe": _SHARED
    | {"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 1024, "moe_intermediate_size": 512}
    | {"num_experts": 32, "num_experts_per_tok": 4},
}
_TINY = {"vocab_size": 288, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"num_hidden_layers": 3, "intermediate_size": 32, "moe_intermediate_size": 16}


def write_checkpoint(folder, config, is_tiny):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        described = transformers.AutoConfig.for_model(**config | (_TINY if is_tiny else {}))
        transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).save_pretrained(folder)
    special = [f"<{number}>" for number in range(32)]  # the benchmarks' mask id is among them
    symbols = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    core.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": special[0], "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_text(file):
    file.write_text("".join(random.Random(0).choices("abcdefgh ", k=200_000)))
