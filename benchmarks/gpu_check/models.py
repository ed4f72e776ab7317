"""Models of published shapes with random weights, and generated text for them. No weight touches the disk."""

import json
import random
from functools import partial

import tokenizers

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960, "eos_token_id": 0}
_QWEN3 |= {"head_dim": 128, "num_key_value_heads": 8, "rope_theta": 1e6}
SHAPES = {
    "Qwen3-1.7B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
    | {"tie_word_embeddings": False},
    # Three of its 48 layers, so that it trains on one card.
    "Qwen3-30B-A3B": _QWEN3
    | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 2048, "num_attention_heads": 32}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "tie_word_embeddings": True},
    "Qwen3.5-0.8B": {"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 40960}
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
    | {"num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": True, "eos_token_id": 0},
}
_TINY = {"vocab_size": 288, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"num_hidden_layers": 4, "intermediate_size": 32, "moe_intermediate_size": 16}
# Of these, a tiny model takes those that its shape has.
_TINY_PARTS = {"num_experts": 8, "num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TINY_PARTS |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


def config_of(name, is_tiny):
    shape = SHAPES[name]
    return shape | _TINY | {key: _TINY_PARTS[key] for key in shape.keys() & _TINY_PARTS} if is_tiny else shape


def write_folder(folder, config):
    """A checkpoint without weights. Its tokenizer has a token for each byte."""
    special = [f"<{number}>" for number in range(32)]  # the benchmarks' mask id is among them
    symbols = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    folder.mkdir(exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special[0]}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_text(file):
    file.write_text("".join(random.Random(0).choices("abcdefgh ", k=200_000)))
    return file


def with_random_weights(model, dtype):
    """They are drawn on the device, since the host would take a minute for 8B."""
    import jax
    import jax.numpy as jnp

    from blockzoo.sharding.parameters import named_variables

    @partial(jax.jit, static_argnums=(1, 2))
    def draw(seed, shape, init):
        if init != "normal":
            return jnp.full(shape, init == "ones", dtype)
        return (0.02 * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)

    for seed, variable in enumerate(named_variables(model).values()):
        variable.set_value(draw(seed, variable.shape, variable.init))
    return model
