"""A setting for the whole process, which is why the command makes it and the library does not."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """On the CPU, XLA frees its scratch memory after every step, and glibc hands it back to the kernel.

    Faulting it in again takes about a quarter of a step. This must run before JAX starts its threads.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # only the first arena can hold large blocks
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
