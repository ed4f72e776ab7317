"""Settings that make the tests fast. They must be made before JAX loads, and every child process inherits them."""

import atexit
import gc
import os
import shutil
import tempfile
from importlib.metadata import version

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
    if "PYTEST_XDIST_WORKER" not in os.environ:
        _share_caches_within_this_run()


def _share_caches_within_this_run():
    """A program is compiled once for all workers and commands. Nothing is left in the home folder or for a next run."""
    folder = tempfile.mkdtemp(prefix="blockzoo-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ.update(
        JAX_COMPILATION_CACHE_DIR=f"{folder}/compiled",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES="-1",
        MPLCONFIGDIR=f"{folder}/matplotlib",
    )
