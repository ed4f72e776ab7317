"""Settings that make the tests fast. They must be made before JAX loads, and every child process inherits them."""

import atexit
import gc
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

_CACHE = Path(__file__).parents[2] / ".test_cache"
_MAX_CACHE_BYTES = 2**30

# Tiny models spend their time compiling, not computing.
_XLA_FLAGS = [
    "xla_backend_optimization_level=0",
    "xla_llvm_disable_expensive_passes",
    "xla_cpu_parallel_codegen_split_count=1",
]
if version("jaxlib").startswith("0.10."):
    _XLA_FLAGS.append("xla_cpu_use_fusion_emitters=false")


def prepare():
    gc.set_threshold(100_000)  # importing and tracing make many objects that last
    os.environ.update(
        XLA_FLAGS=" ".join(f"--{flag}" for flag in _XLA_FLAGS),
        JAX_DEFAULT_MATMUL_PRECISION="highest",
        # The workers fill the cores already, and an idle thread spins.
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
    )
    # transformers copies a folder's code there and imports it, so a process must keep to one place of its own.
    os.environ["HF_MODULES_CACHE"] = modules = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, modules, ignore_errors=True)
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _share_caches()


def _share_caches():
    """A program is compiled once for all workers, commands and later runs. Nothing is left in the home folder.

    JAX keys a program by its whole text and the compiler's version and flags, so changed code is never served stale.
    """
    if sum(file.stat().st_size for file in _CACHE.glob("compiled/*")) > _MAX_CACHE_BYTES:
        shutil.rmtree(_CACHE)  # JAX's own limit lists the folder at every write
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=str(_CACHE / "compiled"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="-1",
        MPLCONFIGDIR=str(_CACHE / "matplotlib"),
    )
