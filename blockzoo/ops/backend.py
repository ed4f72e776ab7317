"""Compile a program, with the settings that were measured to be best on the CPU."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils


def compiled(program: jax.stages.Lowered, *, is_decoding: bool) -> jax.stages.Compiled:
    if not on_cpu():
        return program.compile()
    # The usual schedule starts everything as early as it can, and so holds far more memory at once.
    options: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if not is_decoding:  # YNNPACK's kernels win on a few tokens, and lose on hundreds
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return program.compile(options)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def to_host(array: Array) -> np.ndarray:
    """The whole of an array, on the host. Every process must call it."""
    if not array.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    # JAX keeps the host's copy of an array for as long as the array lives, so a throwaway one is fetched.
    return np.asarray(array if on_cpu() and len(array.devices()) == 1 else array.copy())
