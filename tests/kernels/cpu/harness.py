"""Runs CPU kernels on any number of threads, with every tensor next to a guard page."""

import ctypes
import mmap
from dataclasses import dataclass

import numpy as np
import pytest
import tvm
import tvm_ffi

from regraft.indexing.operations import Operation
from regraft.kernels import Settings, cpu
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.threads import pool
from regraft.kernels.targets import resolve_target
from tests.kernels.cases import Case, assert_same_bits, numpy_dtype

THREADS = (1, 2, 5)

EAGER = Machine(
    worth_threads=0, worth_streaming=0, long_run=8, page=64, look_ahead=512, cache=0, batch=128
)
"""Uses every technique at any size, and makes several batches, blocks and tiles of a small job."""

_LIBC = ctypes.CDLL(None, use_errno=True)
_GARBAGE = 0xA5


def fenced(array: np.ndarray, at_start: bool = False) -> np.ndarray:
    """A copy of `array`. Touching the byte after it, or else the one before it, is a segfault."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + fence)
        assert _LIBC.mprotect(address, ctypes.c_size_t(page), 0) == 0
    start = page if at_start else page + room - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def shared_with_tvm(array: np.ndarray) -> tvm.runtime.Tensor:
    if not array.size:  # TVM objects to the strides that NumPy gives it.
        return tvm.runtime.empty(array.shape, array.dtype.name)
    if array.dtype.name != "bfloat16":  # NumPy does not export this type.
        return tvm_ffi.from_dlpack(array)
    return tvm_ffi.from_dlpack(array.view(np.uint16))._create_view(array.shape, "bfloat16")


def fenced_machine(executable) -> tvm_ffi.Function:
    """`main`. Before each kernel runs, it is tried on copies of its tensors between guard pages."""

    def fence(x, at_start):
        return shared_with_tvm(fenced(x.numpy(), at_start)) if hasattr(x, "numpy") else x

    def rehearse(kernel, name, is_before, _, *arguments):
        if is_before and name.startswith("regraft_") and callable(kernel):  # Not a Relax function.
            for at_start in (False, True):
                kernel(*(fence(x, at_start) for x in arguments))
        return tvm.runtime.vm.VMInstrumentReturnKind.NO_OP

    machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
    machine.set_instrument(rehearse)
    return machine["main"]


def on_threads(count: int, function):
    """There may be more threads than cores."""
    before = pool.size
    pool.resize(count)
    try:
        return function()
    finally:
        pool.resize(before)


@dataclass(frozen=True)
class Compiled:
    case: Case
    settings: Settings
    strategy: str
    function: tvm_ffi.Function

    def check(self, threads=THREADS) -> None:
        """Compare with the reference: the result or the error, and the arguments afterwards."""
        for count in threads:
            on_threads(count, lambda: [self._check_once(at_start) for at_start in (False, True)])

    def _check_once(self, at_start: bool) -> None:
        case = self.case
        arrays = [fenced(array, at_start) for array in case.arrays]
        outputs = [] if self.settings.in_place else [fenced(self._garbage(), at_start)]
        arguments = [*map(shared_with_tvm, arrays), *case.sizes, *map(shared_with_tvm, outputs)]
        try:
            expected = case.expected(self.settings.bounds)
        except IndexError as error:
            with pytest.raises(IndexError) as raised:
                self.function(*arguments)
            assert str(raised.value) == str(error)
            written = None
        else:
            self.function(*arguments)
            written = (outputs or arrays)[0]
            assert_same_bits(written, expected)
        for after, before in zip(arrays, case.arrays, strict=True):
            if after is not written:
                assert_same_bits(after, before)

    def _garbage(self) -> np.ndarray:
        result = np.empty(self.case.shape, numpy_dtype(self.case.operation.dtype))
        result.reshape(-1).view(np.uint8)[:] = _GARBAGE
        return result


def built(
    operation: Operation, machine: Machine | None = None, target="cpu", **settings
) -> tuple[str, tvm_ffi.Function]:
    """The kernel's strategy, and the kernel."""
    target = resolve_target(target)
    kernel = cpu.build(operation, target, Settings(**settings), machine)
    module = tvm.tirx.build(kernel.function.with_attr("global_symbol", "kernel"), target)
    return kernel.strategy, module["kernel"]


def compiled(case: Case, machine: Machine | None = None, target="cpu", **settings) -> Compiled:
    return Compiled(case, Settings(**settings), *built(case.operation, machine, target, **settings))
