"""A setting for the whole process, which is why the command makes it and the library does not."""

import os
import platform
import sys


def restart_with_huge_pages() -> None:
    """On the CPU, XLA allocates its scratch memory anew for every step, and faulting it in takes a fifth of the time.

    Huge pages remove most of that. glibc reads the setting only when a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and "hugetlb" not in tunables and "jax" not in sys.modules:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
