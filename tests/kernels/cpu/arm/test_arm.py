"""Every CPU strategy, and the thread pool, compiled for aarch64 and run under qemu-user."""

import builtins
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.target import Target

from regraft.kernels import Settings, cpu
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.threads import pool, pool_module
from regraft.runtime.tensors import as_array
from tests import needs
from tests.kernels.cases import FAULTY, TYPED, VALID, make
from tests.kernels.cpu.harness import EAGER, Compiled
from tests.kernels.cpu.test_strategies import FORCED
from tests.kernels.fused_cases import FUSED
from tests.kernels.ordering_cases import ORDERINGS

pytestmark = [needs.ARM, pytest.mark.slow]

TARGET = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"})
NEON = replace(EAGER, vector_bytes=16, registers=32)

JOBS = {
    **{f"small_{x}": (VALID[x], Machine.of(TARGET), False) for x in list(VALID)[::4]},
    **{f"forced_{x}": (make(how, x), NEON, in_place) for x, (how, in_place, _) in FORCED.items()},
    **{f"fused_{x}": (case, NEON, False) for x, case in FUSED.items()},
    **{f"ordering_{x}": (case, NEON, False) for x, case in ORDERINGS.items()},
    **{f"faulty_{x}": (case, NEON, case.can_be_in_place) for x, case in FAULTY.items()},
    **{f"typed_{x}": (case, NEON, False) for x, case in TYPED.items()},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each job's strategy, and one program that holds all their kernels."""
    folder = tmp_path_factory.mktemp("arm")
    kernels = {
        name: cpu.build(case.operation, TARGET, Settings(in_place=in_place), machine)
        for name, (case, machine, in_place) in JOBS.items()
    }
    functions = {name: x.function.with_attr("global_symbol", name) for name, x in kernels.items()}
    tvm.tirx.build(tvm.IRModule(functions), TARGET).write_to_file(str(folder / "kernels.o"))
    pool_module(TARGET).write_to_file(str(folder / "pool.o"))
    includes = [f"-I{path}" for path in tvm_ffi.libinfo.include_paths()]
    sources = [Path(__file__).with_name("host.cc"), "kernels.o", "pool.o"]
    command = [needs.ARM_COMPILER, "-std=c++17", "-rdynamic", *includes, *sources, "-o", "host"]
    subprocess.run(command, cwd=folder, check=True)
    return {name: each.strategy for name, each in kernels.items()}, folder / "host"


def emulated(host, name, *arguments):
    """Calls a kernel as if it were in this process, on this thread's number of threads."""
    words, files = [], {}
    for at, argument in enumerate(arguments):
        if isinstance(argument, tvm.runtime.Tensor):
            files[file := host.with_name(f"tensor{at}")] = as_array(argument)
            file.write_bytes(files[file].tobytes())
            dtype = tvm.DataType(argument.dtype)
            argument = ",".join(map(str, [file, int(dtype.type_code), dtype.bits, *argument.shape]))
        words.append(str(argument))
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    command = [*emulator, host, f"__tvm_ffi_{name}", str(pool.size), *words]
    error = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    for file, array in files.items():
        array[...] = np.frombuffer(file.read_bytes(), array.dtype).reshape(array.shape)
    if error:
        kind, _, message = error.partition(": ")
        raise getattr(builtins, kind)(message)


@pytest.mark.parametrize("name", JOBS)
def test_a_kernel_agrees_with_numpy(built, name):
    (strategies, host), (case, _, in_place) = built, JOBS[name]
    kernel = partial(emulated, host, name)
    Compiled(case, Settings(in_place=in_place), strategies[name], kernel).check(threads=[3])


def test_every_strategy_is_among_them(built):
    strategies, host = built
    assert (Machine.of(TARGET).vector_bytes, Machine.of(TARGET).registers) == (16, 32)
    for name, (*_, strategy) in FORCED.items():
        assert strategy in strategies[f"forced_{name}"]
    for name in ("direct", "packed", "dots", "symbolic"):
        assert "product in tiles" in strategies[f"fused_product_{name}"]
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", host], text=True)
    assert "fmla\tv" in listing and "stnp\tq" in listing
