"""Runs GPU code on the CPU, as OpenCL. For a whole Relax module:

    pocl.run(mod, *arrays, deterministic=True)

`pocl.compile` gives an executable for the Relax VM on `tvm.cpu()`, as `tests.support.call` takes.
"""

import ctypes
import os
import re
import warnings
import zlib
from functools import cache

import numpy as np
import tvm
from tvm.target import Target

import regraft
from tests import support
from tests.kernels.gpu import hosted

TARGET = Target("opencl", host="llvm")

# Unoptimised kernels build several times faster, and these run once.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")


def compile(mod: tvm.IRModule, **options) -> tvm.runtime.Executable:
    """As `regraft.compile`, with every kernel on OpenCL: regraft's, and TVM's own."""
    return compile_with(mod, regraft.pipeline(TARGET, **options))


def compile_with(mod: tvm.IRModule, relax_pipeline="default") -> tvm.runtime.Executable:
    with hosted.tir_pipeline(load) as name:
        return tvm.compile(mod, TARGET, relax_pipeline=relax_pipeline, tir_pipeline=name)


def run(mod: tvm.IRModule, *arrays, **options):
    return support.call(compile(mod, **options), *arrays)


@cache
def _opencl():
    import pyopencl

    device = pyopencl.get_platforms()[0].get_devices()[0]
    return pyopencl, pyopencl.CommandQueue(pyopencl.Context([device]))


def load(source: str, kernels) -> hosted.Runner:
    cl, queue = _opencl()
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        program = cl.Program(queue.context, _as_one_program(source)).build(
            "-cl-opt-disable", cache_dir=False
        )

    def run(launch: hosted.Launch) -> None:
        memories = {each for each in launch.arguments if isinstance(each, hosted.Memory)}
        buffers = {memory: _buffer(memory) for memory in memories if memory.size}
        arguments = [
            buffers.get(each) if isinstance(each, hosted.Memory) else each
            for each in launch.arguments
        ]
        grid = tuple(np.multiply(launch.blocks, launch.threads).tolist())
        cl.Kernel(program, _with_short_names(launch.name))(queue, grid, launch.threads, *arguments)
        for memory, buffer in buffers.items():
            cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ, 0, memory.size, "u1")
        queue.finish()

    return run


def _as_one_program(source: str) -> str:
    """TVM builds each kernel apart, which is slow, so its source repeats their declarations."""
    helper = re.search(r"^__inline float atomic_add_float_emu.*?^}$", source, re.M | re.S)
    if helper:
        source = helper[0] + "\n" + source.replace(helper[0], "")
    return _with_short_names(re.sub(r"^__kernel [^{\n]*;$", "", source, flags=re.M))


def _with_short_names(text: str) -> str:
    """TVM names a kernel after all that it fused. PoCL names a file after it, and aborts."""
    return re.sub(r"\w{200,}", lambda name: f"kernel_{zlib.crc32(name[0].encode())}", text)


def _buffer(memory: hosted.Memory):
    cl, queue = _opencl()
    host = (ctypes.c_byte * memory.size).from_address(memory.address)
    return cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
