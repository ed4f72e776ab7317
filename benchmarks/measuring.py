"""Shared by the benchmarks: timing, and the peak memory of a child process."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def peak_bytes(*arguments: object) -> int:
    """The peak resident memory of `python arguments...`."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {arguments}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def idle_bytes() -> int:
    """A process that has imported the library and started JAX."""
    return peak_bytes("-c", "import blockzoo, jax; blockzoo.train; jax.numpy.zeros(1)")


def best_seconds(function: Callable[[], Any], repeats: int = 3) -> float:
    """After one call that compiles."""
    import jax

    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return min(times[1:])
