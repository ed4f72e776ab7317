"""The C++ code under the sanitizers, and a build without a compiler."""

import os
import platform
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="the sanitizers' flags are those of Linux")
@pytest.mark.parametrize(("sanitizers", "arguments"), [("address,undefined", ["fork"]), ("thread", [])])
def test_the_sanitizers_find_nothing(sanitizers, arguments, tmp_path):
    flags = ["-O1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    build = runpy.run_path(str(ROOT / "hatch_build.py"))["compile_with_kernels"]
    build(Path(__file__).with_name("driver.cc"), tmp_path / "driver", *flags)
    assert (tmp_path / "amx.o").exists() == (platform.machine() == "x86_64")  # a build goes on without it
    done = subprocess.run([tmp_path / "driver", *arguments], capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "right\n", "")


def test_without_a_compiler_the_wheel_is_pure_python(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    environment = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert done.stderr.count("without its native CPU kernels") == 1
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert "blockzoo/ops/cpu/native.py" in zipfile.ZipFile(wheel).namelist()
