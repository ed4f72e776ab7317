"""How training memory grows with the size of the data, how close `plan` comes, and what --quantize saves a head."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from inputs import words
from measuring import MODEL, idle_bytes, peak_bytes

SMALL = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 128, "intermediate_size": 384}
SMALL |= {"num_hidden_layers": 4, "num_attention_heads": 4, "tie_word_embeddings": True}
RUN = ("--objective", "block_diffusion", "--batch-size", 1, "--max-steps", 2)
HEAD = ("--objective", "block_draft", "--max-length", 256, "--row-length", 256, "--max-steps", 1)


def generated(file: Path, size: int, length: int) -> Path:
    """About `size` bytes of rows, each of this many words."""
    rng = random.Random(0)
    with file.open("w") as rows:
        while size > 0:
            size -= rows.write(json.dumps({"text": words(rng, length)}) + "\n")
    return file


def train(folder: Path, data: Path, *flags: object) -> float:
    """The peak in GB."""
    out = tempfile.mkdtemp(dir=folder)
    return peak_bytes("-m", "blockzoo", "train", "--data", data, "--output-dir", out, *flags) / 1e9


def compare_with_plan(folder: Path, data: Path, idle: float, *flags: object) -> str:
    command = map(str, (sys.executable, "-m", "blockzoo", "plan", "--json", *flags))
    estimate = json.loads(subprocess.check_output(list(command)))["bytes_per_device"] / 1e9
    return f"estimate {estimate:.2f} GB, measured {train(folder, data, *flags) - idle:.2f} GB over idle"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["data", "plan", "head"])
    parser.add_argument("--model", default=MODEL)
    args, idle = parser.parse_args(), idle_bytes() / 1e9
    print(f"idle: {idle:.2f} GB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(SMALL))
        small = ("--model", folder, "--from-scratch", "--tokenizer", args.model, *RUN)
        text = generated(folder / "text.jsonl", 200_000, 12_000)
        if args.what == "data":
            for megabytes in (50, 500):
                data = generated(folder / "data.jsonl", megabytes * 10**6, 200)
                print(f"{megabytes} MB: {train(folder, data, *small):.2f} GB")
        elif args.what == "plan":
            print(compare_with_plan(folder, text, idle, "--model", args.model, "--row-length", 1024, *RUN))
        else:
            for quantize in ((), ("--quantize", "int8"), ("--quantize", "int4")):
                print(*quantize, compare_with_plan(folder, text, idle, "--model", args.model, *HEAD, *quantize))


main()
