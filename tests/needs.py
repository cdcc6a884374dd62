"""Marks for tests that need a tool which pip does not install. `conftest` acts on them."""

import functools
import importlib.util
import os
import shutil

import pytest

OPENCL = pytest.mark.needs("An OpenCL device")
OCLGRIND = pytest.mark.needs("Oclgrind")
NVCC = pytest.mark.needs("nvcc")
CXX = pytest.mark.needs("A C++ compiler")
QEMU = pytest.mark.needs("qemu-user")
ARM = pytest.mark.needs("An emulated aarch64")
ZIG = pytest.mark.needs("Zig")

ARM_COMPILER = "aarch64-linux-gnu-g++"


def _has_opencl():
    import pyopencl

    try:
        return bool(pyopencl.get_platforms()[0].get_devices())
    except pyopencl.Error:
        return False


_TOOLS = {
    "An OpenCL device": (_has_opencl, "apt install pocl-opencl-icd"),
    "Oclgrind": (lambda: shutil.which("oclgrind"), "apt install oclgrind"),
    "nvcc": (lambda: shutil.which("nvcc"), "install the CUDA toolkit, which needs no GPU"),
    "A C++ compiler": (lambda: shutil.which("g++"), "apt install g++"),
    "qemu-user": (lambda: shutil.which("qemu-x86_64"), "apt install qemu-user"),
    "An emulated aarch64": (
        lambda: shutil.which("qemu-aarch64") and shutil.which(ARM_COMPILER),
        "apt install qemu-user g++-aarch64-linux-gnu",
    ),
    "Zig": (lambda: importlib.util.find_spec("ziglang"), "pip install ziglang"),
}


@functools.cache
def _is_installed(tool):
    return bool(_TOOLS[tool][0]())


def require(mark):
    """Skip the test if the tool of `mark` is missing, or fail it where every tool is expected."""
    [tool] = mark.args
    if not _is_installed(tool):
        message = f"{tool} is missing: {_TOOLS[tool][1]}"
        if os.environ.get("REGRAFT_REQUIRE_TOOLS") == "1":
            pytest.fail(message, pytrace=False)
        pytest.skip(message)
