"""Say what to lower when a step does not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from blockzoo.errors import BlockzooError
from blockzoo.ops.backend import Backend
from blockzoo.ops.host_memory import free_host_memory

_ADVICE = (
    "Lower --micro-batch-size, which leaves the result as it is. If that is 1 already, add --remat, "
    "lower --max-length or --row-length, or train with --lora-rank 16."
)


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or "resource_exhausted" in text or "out of memory" in text:
            raise BlockzooError(f"The device ran out of memory. {_ADVICE}") from None
        raise


def check_step_fits(step: jax.stages.Compiled, backend: Backend) -> None:
    """Refuses a step that would exhaust the host's memory, since Linux would kill the process without a message."""
    analysis = step.memory_analysis()
    if (
        backend.uses_host_memory
        and analysis
        and analysis.temp_size_in_bytes > (free := free_host_memory(with_swap=True))
    ):
        raise BlockzooError(
            f"A step would run out of memory: it needs {analysis.temp_size_in_bytes / 1e9:.1f} GB beside the weights, "
            f"and {free / 1e9:.1f} GB are free. {_ADVICE}"
        )
