"""Compile a program, with the settings that were measured to be best on the CPU."""

from typing import Any

import jax

from blockzoo.sharding.placement import on_cpu


def compiled(program: jax.stages.Lowered, *, is_decoding: bool) -> jax.stages.Compiled:
    if not on_cpu():
        return program.compile()
    # The usual schedule starts everything as early as it can, and so holds far more memory at once.
    options: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if not is_decoding:  # YNNPACK's kernels win on a few tokens, and lose on hundreds
        options["xla_cpu_experimental_ynn_fusion_type"] = ""
    return program.compile(options)
