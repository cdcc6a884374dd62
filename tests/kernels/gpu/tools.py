"""The programs that stand in for a GPU, and what to do where one is missing."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest


def missing(tool: str, install: str):
    """Skip the test, or fail it where every tool is expected."""
    message = f"{tool} is missing: {install}"
    if os.environ.get("REGRAFT_REQUIRE_TOOLS") == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(name: str, install: str) -> str:
    return shutil.which(name) or missing(name, install)


def nvcc(source: str, architecture: int, output: str = "cubin") -> bytes:
    """`source` compiled to "cubin" or "ptx", with the fast math that TVM asks for."""
    compiler = program("nvcc", "install the CUDA toolkit, which needs no GPU")
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "kernels.cu"), Path(folder, "kernels.out")
        given.write_text(source)
        options = [f"-{output}", f"-arch=sm_{architecture}", "--use_fast_math", "-w"]
        done = subprocess.run(
            [compiler, *options, given, "-o", made], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return made.read_bytes()


def device_source(module) -> str:
    """The source of all kernels in a compiled module, however deeply it imports them."""
    if module.kind in ("cuda", "opencl", "metal", "webgpu"):
        return module.inspect_source()
    return "".join(map(device_source, module.imports))
