"""Compile the native CPU kernels into the wheel. If that fails, the wheel is pure Python, and XLA's kernels serve."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "blockzoo" / "ops" / "cpu"
# It stands beside the package, so that each editable install has its own, and the source tree stays clean.
LIBRARY = "_blockzoo_kernels.so"
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-pthread", "-fvisibility=hidden", "-w"]
X86_FLAGS = {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512bw", "-mfma"]}
AMX_FLAGS = [*X86_FLAGS["avx512"], "-mamx-tile", "-mamx-bf16", "-mamx-int8"]


def compile_with_kernels(main: Path, output: Path, *flags: str) -> None:
    """Link `main` with the kernels of every instruction set of this kind of CPU."""
    installed = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    compiler = [*shlex.split(os.environ.get("CXX") or installed), *FLAGS, f"-I{SOURCES}", *flags]
    targets = {"portable": []} | (X86_FLAGS if platform.machine().lower() in ("x86_64", "amd64") else {})
    objects = [output.with_name(f"{name}.o") for name in targets]
    for (name, own_flags), file in zip(targets.items(), objects, strict=True):
        command = [*compiler, *own_flags, f"-DKERNELS={name}", "-c", SOURCES / "kernels.cc", "-o", file]
        subprocess.run(command, check=True)
    if "avx512" in targets and sys.platform == "linux":
        file = output.with_name("amx.o")
        command = [*compiler, *AMX_FLAGS, "-c", SOURCES / "amx.cc", "-o", file]
        # GCC before 11 and Clang before 12 lack AMX, and still build the rest.
        if subprocess.run(command, check=False).returncode == 0:
            compiler, objects = [*compiler, "-DWITH_AMX"], [*objects, file]
    subprocess.run([*compiler, main, *objects, "-o", output], check=True)


def compile_library(output: Path) -> None:
    jaxlib = importlib.util.find_spec("jaxlib")
    if not (jaxlib and jaxlib.origin):
        raise FileNotFoundError("the build needs the headers of jaxlib, which is not installed")
    compile_with_kernels(SOURCES / "handlers.cc", output, "-shared", f"-I{Path(jaxlib.origin).parent / 'include'}")


class NativeKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        library = Path(self._folder.name, LIBRARY)
        try:
            compile_library(library)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.stderr.write(f"blockzoo is built without its native CPU kernels: {error}\n")
            return
        from packaging.tags import platform_tags

        # The library does not use Python, so one wheel serves every version of it.
        system = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
        build_data |= {"pure_python": False, "tag": f"py3-none-{system}"}
        build_data["force_include"][str(library)] = LIBRARY

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
