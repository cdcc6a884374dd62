"""Runs CUDA source on the CPU, through a C++ compiler. It stops at a misaligned vector.

This covers what OpenCL cannot: TVM's CUDA code generator, and atomics on several lanes. The few
lines of PTX are replaced by their meaning, and threads take turns, so it finds no races.
"""

import ctypes
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

_HELPER = re.compile(r"^(__device__ __forceinline__ .* regraft_(\w+)\(.*\)) {\n(.*)\n}", re.M)
_KERNEL = re.compile(r'^extern "C" __global__ void .*?(\w+)\([^()]*\) {$', re.M)
_RED = re.compile(r'asm volatile\("red\.global\.add.*?\.(\w+) \[%0\].*?:: (.*) : "memory"\);')
_MEANINGS = {
    "add": "x0 + x1",
    "sub": "x0 - x1",
    "mul": "x0 * x1",
    "div": "x0 / x1",
    "neg": "-x0",
    "min": "fminf(x0, x1)",
    "max": "fmaxf(x0, x1)",
    "fma": "fmaf(x0, x1, x2)",
    "set_eq": "-(x0 == x1)",
    "set_lt": "-(x0 < x1)",
    "set_le": "-(x0 <= x1)",
    "set_neu": "-(x0 != x1)",
    "set_gt": "-(x0 > x1)",
    "set_ge": "-(x0 >= x1)",
    "abs": "fabsf(x0)",
    "sqrt": "sqrtf(x0)",
    "cvt": "x0",
    "cvt_rni": "nearbyintf(x0)",
    "cvt_rmi": "floorf(x0)",
    "cvt_rpi": "ceilf(x0)",
    "cvt_rzi": "truncf(x0)",
}
_FLAGS = [
    *("-std=c++17", "-shared", "-fPIC", "-w", "-fwrapv", "-ffp-contract=off"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-fcf-protection=none"),
]


def build(source: str, library: Path, *flags) -> None:
    """A library with `launch_NAME(sizes, arguments)` for each kernel."""
    command = ["g++", *_FLAGS, "-x", "c++", "-", "-x", "none", *flags, "-o", library]
    subprocess.run(command, input=_translated(source), text=True, check=True)


class Kernels:
    """Runs the launches that `hosted` diverts."""

    def __init__(self, source: str, kernels=()) -> None:
        with tempfile.TemporaryDirectory() as folder:
            build(source, path := Path(folder, "kernels.so"))
            self._library = ctypes.CDLL(str(path))
        self.atomics = Counter()
        """How many each address has received."""
        self._count = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda at: self.atomics.update([at]))
        hook = ctypes.c_void_p.in_dll(self._library, "on_atomic")
        hook.value = ctypes.cast(self._count, ctypes.c_void_p).value

    def __call__(self, launch) -> None:
        words = [ctypes.c_int64(int(getattr(each, "address", each))) for each in launch.arguments]
        addresses = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
        sizes = (ctypes.c_uint * 6)(*launch.blocks, *launch.threads)
        self._library[f"launch_{launch.name}"](sizes, addresses)


def _translated(source: str) -> str:
    helpers = [_without_ptx(*match.groups()) for match in _HELPER.finditer(source)]
    # C++ wants an alignment before `static`.
    bodies = re.sub(r"__shared__ (alignas\(\d+\))", r"\1 __shared__", source)
    bodies = bodies[bodies.index('extern "C" __global__') :]
    entries = [f"ENTRY({name})" for name in _KERNEL.findall(bodies)]
    return "\n".join([f'#include "{Path(__file__).with_suffix(".h")}"', *helpers, bodies, *entries])


def _without_ptx(head: str, name: str, body: str) -> str:
    def add_lanes(red: re.Match) -> str:
        operands = re.sub(r'"\w"', "", red[2])
        return f"add_lanes(add_{red[1]}, {operands});"

    body = _RED.sub(add_lanes, body)
    if library := re.search(r"float y = __nv_(.*?);", body):
        body = f"return {library[1]};"
    elif "asm" in body:
        body = f"return {_MEANINGS[re.sub(r'_rn(?=_)|_[fs](32|64)', '', name)]};"
    return f"{head} {{ {body} }}"
