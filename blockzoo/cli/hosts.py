"""The flags of a multi-host run, and the call that connects its processes."""

import logging
import os
import sys
from dataclasses import dataclass

from blockzoo.errors import BlockzooError


@dataclass(frozen=True, kw_only=True)
class HostFlags:
    distributed: bool = False
    """Join the other hosts of a TPU pod, or of a Slurm or MPI job."""
    coordinator: str | None = None
    """Elsewhere: HOST:PORT of process 0. It needs the next two flags."""
    num_processes: int | None = None
    """How many processes take part."""
    process_id: int | None = None
    """This one's number, from 0."""


def join(flags: HostFlags) -> bool:
    """Connects to the other processes, if the flags ask for it. Returns whether this is process 0, which reports."""
    by_hand = (flags.coordinator, flags.num_processes, flags.process_id)
    if by_hand != (None,) * 3 and (None in by_hand or flags.process_id not in range(flags.num_processes or 0)):
        raise BlockzooError("Give --coordinator HOST:PORT, --num-processes N and a --process-id below N, all three.")
    import jax

    try:
        if flags.coordinator:
            jax.distributed.initialize(*by_hand, cluster_detection_method="deactivate")
        elif flags.distributed:
            jax.distributed.initialize()
    except (ValueError, RuntimeError) as error:
        raise BlockzooError(
            f"Could not join the other hosts ({error}). Check --coordinator, --num-processes and --process-id."
        ) from None
    if flags.coordinator or flags.distributed:
        # The libraries that connect hosts print to file descriptor 1, where only results may go. So keep a copy of it
        # for Python, and point the original at standard error.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    if jax.process_index():
        logging.getLogger("blockzoo").setLevel(logging.ERROR)
    return jax.process_index() == 0
