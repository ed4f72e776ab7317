"""How much more of the host's memory this process may take."""

from contextlib import suppress
from pathlib import Path

import psutil

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def free_host_memory(*, with_swap: bool) -> int:
    """In bytes. A container sees the whole machine's memory, and is killed at its own limit."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free * with_swap
    with suppress(OSError, ValueError):  # the file is missing or says "max" if there is no limit
        free = min(free, int(CONTAINER_LIMIT.read_text()) - psutil.Process().memory_info().rss)
    return max(free, 0)
