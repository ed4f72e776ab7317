"""The fixtures of the release that added joint models, PEFT adapters, DFlash heads and regenerated answers.

They build on the bases of the first release. As a script with that release on PYTHONPATH, this writes them.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import released
from released import CHATS

import blockzoo

FIXTURES = Path(__file__).with_name("2380cc9")
BASE = released.FIXTURES / "base"

_RUN = {"max_steps": released.STEPS, "warmup_steps": 2, "batch_size": 1, "row_length": 96, "learning_rate": 0.01}
RUNS = {
    "joint-run": _RUN | {"objective": "joint", "lora_rank": 2},
    "dspark-run": _RUN
    | {"objective": "block_draft", "head_type": "dspark", "head_layers": 1, "draft_slots": 2}
    | {"regenerate": True, "max_new_tokens": 20},
}
HEADS = {
    "adapter-head": {"lora_rank": 2},
    "dflash-head": {"head_type": "dflash", "head_layers": 1},
    "dspark-head": {"head_type": "dspark", "head_layers": 1},
}
MODELS = {"joint": {"schedule": "fused"}, "joint-adapter/adapter": {"schedule": "fused"}}
MODELS |= {"diffusion": {"threshold": 0.5}, "sdar": {"threshold": 0.5}}


def answers(fixtures, name):
    if name in HEADS:
        return released.answers(BASE, draft=fixtures / name, schedule="separate")
    return released.answers(fixtures / name, **MODELS[name])


def run_results(fixtures, name, scratch):
    folder = shutil.copytree(fixtures / name, scratch / name)
    metrics = blockzoo.train(BASE, CHATS, folder, **RUNS[name]).metrics
    return {"losses": [line["loss"] for line in metrics], "weights": released.weight_summary(folder)}


def write(fixtures, scratch):
    from write_fixtures import SIZES, train_and_keep_export, write_config, write_stopped_run

    fixtures.mkdir()
    base = shutil.copytree(BASE, fixtures.with_name(released.FIXTURES.name) / "base")
    train_and_keep_export(base, fixtures / "joint", objective="joint", max_steps=60)
    train_and_keep_export(base, fixtures / "joint-adapter", objective="joint", lora_rank=2, no_merge=True, max_steps=60)
    file = fixtures / "joint-adapter/adapter/adapter_config.json"
    file.write_text(file.read_text().replace(str(base), f"../../../{released.FIXTURES.name}/base"))
    for name, options in HEADS.items():
        train_and_keep_export(base, fixtures / name, objective="block_draft", max_steps=60, **options)
    for name, options in RUNS.items():
        write_stopped_run(base, fixtures / name, options)

    released.printed_by("convert", "--model", released.FIXTURES / "export", "--output-dir", fixtures / "diffusion")
    qwen3 = write_config(scratch / "qwen3", SIZES | {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 8})
    blocks = {"objective": "block_diffusion", "contract": "same_position/all_masked"}
    train_and_keep_export(qwen3, scratch / "blocks", from_scratch=True, max_steps=120, **blocks)
    released.printed_by("convert", "--model", scratch / "blocks", "--output-dir", fixtures / "sdar", "--format", "sdar")

    results = {name: answers(fixtures, name) for name in (*MODELS, *HEADS)}
    results |= {name: run_results(fixtures, name, scratch) for name in RUNS}
    (fixtures / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(sys.argv[1]), Path(temporary))
