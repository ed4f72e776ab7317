"""Random weights at Qwen3.5-0.8B's shape: decoding beside llama.cpp, and a training step beside transformers.

The step is a causal one, since transformers' recurrent layers know no canvases. Both train all weights in float32 with
AdamW, on the same count of tokens. The model is written into `folder`, unless it is there already.
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
from measuring import HUGE_PAGES, MODEL, child, print_row

CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
STEPS = 3  # the first one warms up


def write_model(folder):
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIG)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for file in Path(snapshot_download(MODEL, allow_patterns="tokenizer*")).glob("tokenizer*"):
        shutil.copy(file, folder)


def blockzoo_steps(folder, length):
    import blockzoo

    words = np.random.default_rng(0).choice(["tea", "and", "one", "cup", "milk"], 2 * STEPS * length)
    rows = {"batch_size": 1, "max_length": length, "row_length": length, "max_steps": STEPS}
    times = []

    def note_time(metrics, _):
        times.append(time.perf_counter())
        assert metrics["num_tokens"] == len(times) * length
        if len(times) == STEPS:
            raise SystemExit  # before the run writes its 12 GB

    with tempfile.TemporaryDirectory() as work, suppress(SystemExit):
        (text := Path(work, "text.txt")).write_text(" ".join(words))
        options = {"objective": "causal_lm", "compute_dtype": "float32", "on_step": note_time, **rows}
        blockzoo.train(folder, text, Path(work, "run"), **options)
    return times


def transformers_steps(folder, length):
    import recipe
    import torch

    trainer = recipe.Trainer(recipe.load(folder)[0])
    times = []
    for token_ids in torch.randint(1000, (STEPS, 1, length), device=recipe.DEVICE):
        trainer.model(token_ids, labels=token_ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()
        times.append(time.perf_counter())
    return times


TRAINERS = {"transformers": transformers_steps, "blockzoo": blockzoo_steps}


def compare_training(folder, length):
    print_row("Trainer", "Seconds a step", "Ratio", "GB")
    baseline = None
    for name in TRAINERS:
        output, resident = child(__file__, folder, f"--trainer={name}", f"--length={length}", **HUGE_PAGES)
        seconds = median(np.diff(json.loads(output)))
        baseline = baseline or seconds
        print_row(name, f"{seconds:.1f}", f"{baseline / seconds:.2f}x", f"{resident / 1e9:.1f}")


def compare_decoding(folder, llama_cpp):
    from llama_cpp_speed import GGUF_TYPES, convert

    for kind in GGUF_TYPES:
        if not (file := folder / f"{kind}.gguf").exists():
            convert(llama_cpp, folder, kind, folder, "--no-mtp").rename(file)
    script = Path(__file__).with_name("llama_cpp_speed.py")
    print(child(script, llama_cpp, f"--model={folder}", f"--gguf={folder}", "--runs=3")[0], end="")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-cpp", type=Path, help="time decoding beside this checkout, and no training")
    parser.add_argument("--length", type=int, default=512, help="of a training step's one row")
    parser.add_argument("--trainer", choices=TRAINERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.folder / "config.json").exists():
        write_model(args.folder)
    if args.trainer:
        print(json.dumps(TRAINERS[args.trainer](args.folder, args.length)))
    elif args.llama_cpp:
        compare_decoding(args.folder, args.llama_cpp)
    else:
        compare_training(args.folder, args.length)


if __name__ == "__main__":
    main()
