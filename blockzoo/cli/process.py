"""Settings for the whole process, which is why the command makes them and the library does not."""

import gc
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path


def collect_garbage_less_often() -> None:
    """Importing and tracing make many objects that last, and the collector would go over them again and again."""
    gc.set_threshold(100_000)


def keep_compiled_programs() -> None:
    """Switch JAX's persistent cache on, unless the user has set it. It holds machine code, so the folder is private."""
    with suppress(OSError, RuntimeError):  # no home, or one that cannot be written
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "blockzoo" / "compiled"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
                os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))


def restart_with_huge_pages() -> None:
    """On the CPU, XLA allocates its scratch memory anew for every step, and faulting it in takes a fifth of the time.

    Huge pages remove most of that. glibc reads the setting only when a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and "hugetlb" not in tunables and "jax" not in sys.modules:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
