"""One stage of the check. It prints a line of JSON for each row of the table."""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import measuring  # noqa: F401  (it sets the environment that is changed below)

from gpu_check.models import config_of, write_folder, write_text

del os.environ["JAX_DEFAULT_MATMUL_PRECISION"]  # the other benchmarks force it, and here blockzoo must decide
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
# Otherwise XLA turns its CUDA graphs off under the profiler.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_enable_command_buffers_during_profiling"


class Sizes(NamedTuple):
    rows: int  # of a training step
    length: int  # tokens in each
    steps: int
    prompt_length: int
    new_tokens: int
    batch: int  # of decoding


FULL = Sizes(rows=16, length=1024, steps=5, prompt_length=128, new_tokens=256, batch=32)
TINY = Sizes(rows=2, length=16, steps=2, prompt_length=4, new_tokens=4, batch=2)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage", choices=["kernels", "agreement", "experts", "decode", "train", "peer"])
parser.add_argument("shape", nargs="?")
parser.add_argument("cases", nargs="*")
parser.add_argument("--tiny", action="store_true")
args = parser.parse_args()
sizes = TINY if args.tiny else FULL


def report(work, result, **more):
    print(json.dumps({"work": work, "result": result, **more}), flush=True)


def backend_under_test():
    from blockzoo.ops.backend import GPU, choose_backend

    if args.tiny:
        return replace(GPU, interprets_kernels=True, prefill_chunk=16, prefill_slots=32)
    if (backend := choose_backend()).platform == "cpu":
        sys.exit("JAX sees no accelerator. Install its build for one, or pass --tiny.")
    return backend


def kernels(folder):
    from gpu_check import kernels

    kernels.check(backend_under_test(), args.tiny, report)


def agreement(folder):
    from gpu_check import decoding

    config = config_of("Qwen3.5-0.8B", is_tiny=True) | {"tie_word_embeddings": False}  # or it would repeat one token
    decoding.check(write_folder(folder / "tiny", config), backend_under_test(), report)


def experts(folder):
    from gpu_check import experts

    experts.measure(config_of(args.shape, args.tiny), backend_under_test(), sizes, report)


def decode(folder):
    from gpu_check import decoding

    decoding.measure(model_in(folder), args.cases, backend_under_test(), sizes, report)


def train(folder):
    from gpu_check import training

    for objective in args.cases:
        training.measure(
            model_in(folder), write_text(folder / "text.txt"), objective, backend_under_test(), sizes, report
        )


def peer(folder):
    os.environ["JAX_PLATFORMS"] = "cpu"  # it only builds the batches
    from gpu_check import peer, peer_batches, training

    for objective in args.cases:
        text = write_text(folder / "text.txt")
        task, batch, tokens = training.task_and_batch(model_in(folder), text, objective, sizes.rows, sizes.length)
        inputs = peer_batches.head_of(task), peer_batches.microbatches(task, batch), tokens
        peer.measure(f"{args.shape}, {objective}", config_of(args.shape, args.tiny), *inputs, sizes, report)


def model_in(folder):
    return write_folder(folder / args.shape, config_of(args.shape, args.tiny))


with tempfile.TemporaryDirectory() as temporary:
    globals()[args.stage](Path(temporary))
