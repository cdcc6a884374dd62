"""Compiles for a GPU, but keeps every tensor in host memory and hands each launch to Python.

The host code, with its branches, loops and scratch memory, is TVM's own, as is the device source.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir.pipeline import default_s_tir_pipeline, finalize_device_passes
from tvm.target import Target
from tvm.tirx.compilation_pipeline import PIPELINE_MAP

_HOST = Target("llvm", host="llvm")
_SERIAL = itertools.count()


@dataclass(frozen=True)
class Memory:
    address: int
    size: int


@dataclass(frozen=True)
class Launch:
    name: str
    arguments: list[Memory | np.generic]
    blocks: tuple[int, ...]
    threads: tuple[int, ...]


Runner = Callable[[Launch], None]
Loader = Callable[[str, dict[str, tirx.PrimFunc]], Runner]
"""Takes the device source of a module, and its kernels by name."""


@contextmanager
def tir_pipeline(load: Loader) -> Iterator[str]:
    """The name of TVM's usual TIR pipeline, with the launches diverted."""
    make_packed_api = tirx.transform.MakePackedAPI()
    divert = tvm.transform.module_pass(lambda mod, _: _divert(mod, load), opt_level=0)
    diverted = tvm.transform.Sequential([divert, make_packed_api])
    with (
        mock.patch.object(tirx.transform, "MakePackedAPI", lambda: diverted),
        mock.patch.dict(PIPELINE_MAP, hosted=default_s_tir_pipeline),
    ):
        yield "hosted"


def _divert(mod: tvm.IRModule, load: Loader) -> tvm.IRModule:
    kernels = {
        name.name_hint: function
        for name, function in mod.functions.items()
        if "tirx.kernel_launch_params" in function.attrs
    }
    entry = f"regraft.tests.launch{next(_SERIAL)}"
    if kernels:
        run = load(_source(kernels), kernels)
        tvm.register_global_func(entry, lambda name, *args: run(_launch(name, kernels[name], args)))

    def redirect(call):
        is_packed = isinstance(call.op, tvm.ir.Op) and "call_packed" in call.op.name
        if not is_packed and getattr(call.op, "name", "") != "tirx.call_ffi_kernel":
            return call
        name, *arguments = call.args
        if name.value not in kernels:
            return call
        return tirx.call_packed(entry, name, *itertools.chain(*map(_with_size, arguments)))

    hosts = {
        name: tvm_ffi.structural_map(function, (tvm.ir.Call, redirect)).with_attr("target", _HOST)
        for name, function in mod.functions.items()
        if name.name_hint not in kernels
    }
    return tvm.IRModule(hosts, attrs=mod.attrs)


def _source(kernels: dict[str, tirx.PrimFunc]) -> str:
    target = next(iter(kernels.values())).attrs["target"]
    finished = finalize_device_passes()(tvm.IRModule(kernels))
    return tvm.get_global_func(f"target.build.{target.kind.name}")(
        finished, target
    ).inspect_source()


def _with_size(argument):
    """A pointer is followed by the bytes that lie behind it."""
    if not isinstance(argument.ty, tvm.ir.PointerType):
        return [argument]
    [buffer] = argument.args
    count = math.prod(size.astype("int64") for size in buffer.shape)
    return [argument, count * tvm.DataType(str(buffer.dtype)).itemsize]


def _launch(name: str, kernel: tirx.PrimFunc, values) -> Launch:
    values, arguments = iter(values), []
    for parameter in kernel.params:
        value = next(values)
        if isinstance(parameter.ty, tvm.ir.PointerType):
            arguments.append(Memory(getattr(value, "value", 0) or 0, next(values)))
        else:
            arguments.append(np.dtype(str(parameter.ty.dtype)).type(value))
    extents = dict(zip(kernel.attrs["tirx.kernel_launch_params"], values, strict=True))
    blocks, threads = (
        # TVM's runtime launches one block for an extent of zero.
        tuple(max(extents.get(f"{kind}.{axis}", 1), 1) for axis in "xyz")
        for kind in ("blockIdx", "threadIdx")
    )
    return Launch(str(name), arguments, blocks, threads)
