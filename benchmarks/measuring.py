"""Shared by the benchmarks: the model, timing, and the peak memory of a child process."""

import json
import os
import subprocess
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE, MASK_ID = 4, 16  # what blockzoo picks for it
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # as `blockzoo train` sets for itself

# On a GPU: real float32, as PyTorch computes it, and room for both libraries.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def read_chats(file):
    return [json.loads(line)["messages"] for line in file.read_text(encoding="utf-8").splitlines()]


def child(*arguments, **environment):
    """The output of `python arguments...`, and its peak resident memory."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return output, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_bytes(*arguments):
    return child(*arguments)[1]


def idle_bytes():
    """A process that has imported the library and started JAX."""
    return peak_bytes("-c", "import blockzoo, jax; blockzoo.train; jax.numpy.zeros(1)")


def best_seconds(function, repeats=3):
    """After one call that compiles."""
    import jax

    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return min(times[1:])


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
