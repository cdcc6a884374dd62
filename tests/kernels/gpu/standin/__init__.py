"""A stand-in for NVIDIA's driver, over which TVM's real CUDA runtime works without a GPU.

TVM looks for CUDA once, when it is imported, so tests on the stand-in run in another process.
This module must not import TVM.
"""

import ctypes
import functools
import hashlib
import importlib
import inspect
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tests import needs
from tests.kernels.gpu.standin import emulated

_RUNTIME, _DRIVER = "libcudart.so.13", "libcuda.so.1"
_CALLS_BEFORE_EACH_ACCESS = [
    *("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"),
    *("--param=asan-stack=0", "--param=asan-globals=0", "-O1", "-fno-strict-aliasing"),
]


class StandIn:
    """The libraries in `folder`, with the images of device code that they can run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def environment(self) -> dict[str, str]:
        """What makes a new process use the stand-in."""
        return {"LD_LIBRARY_PATH": str(self.folder), "STANDIN_IMAGES": str(self.folder)}

    def build(self) -> None:
        (self.folder / "versions").write_text(f"{_RUNTIME} {{ global: *; }};")
        source = Path(__file__).with_name("driver.cc")
        compiler = ["g++", "-std=c++17", "-shared", "-fPIC", "-O1", "-Wall"]
        for name, inputs in (
            (_RUNTIME, [source, "-Wl,--version-script=versions", "-ldl"]),
            (_DRIVER, ["-x", "c++", os.devnull]),  # Its functions are in the other.
        ):
            command = [*compiler, f"-Wl,-soname,{name}", "-o", name, *inputs]
            subprocess.run(command, cwd=self.folder, check=True)

    def add(self, source: str, image: bytes | None = None) -> bytes:
        """Run `source` whenever `image` is loaded. By default that is a mere token."""
        name = hashlib.sha256(source.encode()).hexdigest()
        path, image = self.folder / f"{name}.so", image or name.encode()
        if not path.exists():
            emulated.build(source, path, *_CALLS_BEFORE_EACH_ACCESS, self.folder / _RUNTIME)
        path.with_suffix(".image").write_bytes(image)
        return image


@functools.cache
def installed() -> StandIn:
    """The stand-in of this process, built on first use."""
    if folder := os.environ.get("STANDIN_IMAGES"):
        return StandIn(Path(folder))
    installed.directory = tempfile.TemporaryDirectory()
    stand_in = StandIn(Path(installed.directory.name))
    stand_in.build()
    return stand_in


def take_launches() -> list[tuple[str, tuple[int, ...]]]:
    """The name and the grid of each launch since the last call."""
    take = ctypes.CDLL(_RUNTIME).standin_take_launches
    take.restype = ctypes.c_char_p
    lines = map(str.split, take().decode().splitlines())
    return [(name, tuple(map(int, grid))) for name, *grid in lines]


def on_stand_in(test):
    """Makes `test` run in a process whose GPU is the stand-in."""

    @functools.wraps(test)
    def send(**arguments):
        try:
            _worker().submit(_run, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _worker.cache_clear()
            raise

    return needs.CXX(send)


@functools.cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (installed(),))


def _start(stand_in: StandIn) -> None:
    os.environ |= stand_in.environment
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    for name in (_RUNTIME, _DRIVER):
        ctypes.CDLL(str(stand_in.folder / name))
    tvm = importlib.import_module("tvm")
    tvm.register_global_func("tvm_callback_cuda_compile", stand_in.add, override=True)


def _run(module: str, name: str, arguments: dict) -> None:
    take_launches()
    inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)
