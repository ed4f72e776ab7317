"""Write the compatibility fixtures, and the results that they must give: write_fixtures.py FOLDER

Run it with a release on PYTHONPATH. The folder of an earlier release is never written again. Models and data are
generated here, from seeds.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import released
import tokenizers
import yaml

import blockzoo

TEMPLATE = (
    "{% for message in messages %}<turn>{{ message['role'][0] }}:{{ message['content'] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
SIZES = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 128, "tie_word_embeddings": True, "eos_token_id": 2}
EXPERTS = {"q_lora_rank": None, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
EXPERTS |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 4, "num_hidden_layers": 1, "first_k_dense_replace": 0}
CONFIGS = {
    "base": SIZES | {"model_type": "llama", "num_key_value_heads": 1},
    "experts-base": SIZES | EXPERTS | {"model_type": "deepseek_v3"},
}


class Stop(Exception):
    pass


def write_config(folder, config):
    special = ["<pad>", "<turn>", "<end>", "<mask>"]
    symbols = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    folder.mkdir()
    core.save(str(folder / "tokenizer.json"), pretty=False)
    tokens = {"eos_token": "<end>", "mask_token": "<mask>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def train_and_keep_export(model, folder, **options):
    blockzoo.train(model, released.CHATS, folder, batch_size=2, row_length=96, learning_rate=0.02, **options)
    shutil.rmtree(folder / "state")
    for name in ("loss.png", "metrics.jsonl", "train_config.yaml"):
        (folder / name).unlink()


def write_stopped_run(model, folder, options):
    def stop(metrics, _):
        if metrics["step"] == released.STOPPED_AT:
            raise Stop

    with suppress(Stop):
        blockzoo.train(model, released.CHATS, folder, on_step=stop, **options)
    (folder / "loss.png").unlink()  # the largest file, and no run reads it


def surface(fixtures, scratch):
    keys = {name: released.json_keys(words) for name, words in released.json_commands(fixtures, scratch).items()}
    config = yaml.safe_load((scratch / "run/train_config.yaml").read_text())
    return {
        "parameters": {
            module: {name: released.parameters_of(module, name) for name in import_module(module).__all__}
            for module in released.PUBLIC_MODULES
        },
        "flags": {command: released.flags_of(command) for command in released.COMMANDS},
        "json keys": keys,
        "config": {key: value for key, value in config.items() if not key.endswith(("model", "data", "output_dir"))},
    }


def main(fixtures, scratch):
    fixtures.mkdir()
    for name, config in CONFIGS.items():
        train_and_keep_export(write_config(scratch / name, config), fixtures / name, from_scratch=True, max_steps=120)
    train_and_keep_export(fixtures / "base", fixtures / "export", objective="block_diffusion", max_steps=60)
    train_and_keep_export(fixtures / "base", fixtures / "head", objective="block_draft", lora_rank=2, max_steps=60)
    for name, (base, options) in released.RUNS.items():
        write_stopped_run(fixtures / base, fixtures / name, options)

    results = {
        "export": released.export_results(fixtures),
        "head": {schedule: released.head_results(fixtures, schedule) for schedule in ("separate", "fused")},
        "runs": {name: released.run_results(fixtures, name, scratch) for name in released.RUNS},
    }
    (fixtures / "results.json").write_text(json.dumps(results) + "\n")
    (fixtures / "surface.json").write_text(json.dumps(surface(fixtures, scratch)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
