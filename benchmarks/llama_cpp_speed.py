"""Decoding at batch 1 beside llama.cpp, prefill included. The contenders take turns, and figures are medians.

llama-bench feeds in random tokens and samples none, so llama.cpp is spared the work of picking tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean, median

import loky
from huggingface_hub import snapshot_download
from measuring import MASK_ID, MODEL, print_row, read_chats

import blockzoo
from blockzoo.models.decoding_weights import quantized

PEERS = {"bfloat16": ("f16", "bf16"), "int8": ("q8_0",), "int4": ("q4_0",)}


def folder_of(model):
    return model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])


def convert(llama_cpp, model, kind, folder, *flags):
    file, script = folder / f"{Path(model).name}-{kind}.gguf", llama_cpp / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder_of(model), "--outtype", kind, "--outfile", file, *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return sys.exit(done.stderr) if done.returncode else file


def gguf_of(llama_cpp, model, kind, folder):
    """The model as KIND.gguf in the folder, which is written if it is not there yet."""
    if (file := folder / f"{kind}.gguf").exists():
        return file
    if kind == "f16":
        return convert(llama_cpp, model, kind, folder).rename(file)
    command = [llama_cpp / "build/bin/llama-quantize", gguf_of(llama_cpp, model, "f16", folder), file, kind]
    subprocess.run(command, capture_output=True, check=True)
    return file


def theirs(llama_cpp, file, prompt_length, count):
    """The prefill writes the first token, so `count` tokens take one pass less."""
    sizes = ["-p", 0, "-n", 0, "-pg", f"{prompt_length},{count - 1}", "-t", loky.cpu_count(only_physical_cores=True)]
    command = [llama_cpp / "build/bin/llama-bench", "-m", file, *map(str, sizes), "-r", "1", "-o", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return count / (result["avg_ns"] / 1e9)


def ours(model, prompts, **options):
    answers = blockzoo.generate(model, prompts, batch_size=1, **options)
    return sum(len(answer.token_ids) for answer in answers) / sum(answer.seconds for answer in answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "llama_cpp", type=Path, help="a checkout of llama.cpp, with llama-bench and llama-quantize in build/bin"
    )
    parser.add_argument("--model", default=MODEL, help="with bfloat16 weights")
    parser.add_argument("--chats", type=Path, help="answer eight of these, so that a model can draft")
    parser.add_argument("--gguf", type=Path, help="a folder that keeps the converted model, as f16.gguf and so on")
    parser.add_argument("--weights", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--prompt-tokens", type=int, default=96, help="without --chats")
    parser.add_argument("--new-tokens", type=int, default=128, help="with 1, only the prompt is timed")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    model = blockzoo.load(args.model)
    prompts = [list(range(1000, 1000 + args.prompt_tokens))]
    if args.chats:
        prompts = [chat[:-1] for chat in read_chats(args.chats)[:8]]
    else:
        model.origin.tokenizer.stop_ids = (MASK_ID,)  # never written, so the answer has its full length
    models = {name: model if name == "bfloat16" else quantized(model, name) for name in args.weights}
    decoding = {"max_new_tokens": args.new_tokens, "prefix_cache": 0}
    answers = blockzoo.generate(models[args.weights[-1]], prompts, batch_size=1, **decoding)
    prompt_length = round(mean(len(answer.prompt_token_ids) for answer in answers))
    count = round(mean(len(answer.token_ids) for answer in answers))

    with tempfile.TemporaryDirectory() as folder:
        contenders = {}
        for name in args.weights:
            for kind in PEERS[name]:
                file = gguf_of(args.llama_cpp, args.model, kind, args.gguf or Path(folder))
                contenders[kind] = partial(theirs, args.llama_cpp, file, prompt_length, count)
            contenders[name] = partial(ours, models[name], prompts, **decoding)
        runs = [{name: contender() for name, contender in contenders.items()} for _ in range(args.runs)]

    print(f"{prompt_length} tokens of prompt and {count} new ones")
    print_row("Weights", "llama.cpp, tokens/s", "blockzoo, tokens/s", "Ratio")
    counted = prompt_length if count == 1 else 1
    for name in args.weights:
        peer = max(PEERS[name], key=lambda kind: median(run[kind] for run in runs))
        ratios = [run[name] / run[peer] for run in runs]
        speeds = (f"{counted * median(run[key] for run in runs):.1f}" for key in (peer, name))
        print_row(f"{name}, to {peer}", *speeds, f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
