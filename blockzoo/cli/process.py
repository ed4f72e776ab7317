"""Speed-ups that affect the whole process. The command line applies them; the library leaves its caller's alone."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path


def release_freed_memory() -> None:
    """Hands back to the system what the compiler has freed, which glibc would keep: often more than a gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has chosen a folder for it.

    The cache holds machine code, so its folder is created for the user alone.
    """
    with suppress(OSError, RuntimeError):  # no home, or one that cannot be written
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockzoo" / "compiled"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
                _remove_unfinished_programs(folder)


def _remove_unfinished_programs(folder: Path) -> None:
    """Removes cached programs that lack their access time. A full disk leaves those, and they fail all later writes."""
    names = {file.name for file in folder.iterdir()}
    for name in names:
        if name.endswith("-cache") and name.removesuffix("cache") + "atime" not in names:
            (folder / name).unlink(missing_ok=True)


def restart_with_huge_pages() -> None:
    """Restarts this process with glibc's malloc set to use huge pages.

    On the CPU, XLA allocates new scratch memory for every step, and the page faults take a fifth of the step's time.
    Huge pages remove most of them. The restart is needed because glibc reads the setting only when a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and "hugetlb" not in tunables and "jax" not in sys.modules:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
