"""The flags of a multi-host run, and the call that connects its processes."""

import logging
import os
import sys
from dataclasses import dataclass

from blockzoo.errors import BlockzooError

_VISIBLE_DEVICES = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")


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
            visible = {name: jax.config.values[name] for name in _VISIBLE_DEVICES}
            jax.distributed.initialize()
            if _is_alone_on_its_host() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
                for name, devices in visible.items():  # JAX has assumed a process for each GPU, and left it one
                    jax.config.update(name, devices)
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


def _is_alone_on_its_host() -> bool:
    """Whether this is the host's only process. Open MPI is asked first, since it may run inside a Slurm job."""
    if local_size := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return local_size == "1"
    return "SLURM_NTASKS" in os.environ and os.environ["SLURM_NTASKS"] == os.environ.get("SLURM_STEP_NUM_NODES")
