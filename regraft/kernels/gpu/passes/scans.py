"""A cumulative sum along the last axis, with barriers, in place of TVM's.

TVM's is right only where 32 threads run in lockstep. Every write through a mask uses one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import tvm
from tvm import tirx

from regraft.kernels.addressing import Scope
from regraft.kernels.arithmetic import working_type
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.gpu.code import GpuCode, Thread, host_function, load
from regraft.kernels.gpu.device import Device

_STOCK_NAME = "gpu_2d_continuous_cumsum"
_PER_THREAD = 8


def with_own_scans(mod: tvm.IRModule, device: Device) -> tvm.IRModule:
    """`mod`, which has been through `DispatchSortScan`."""
    changed = mod.clone()
    for name, function in mod.functions_items():
        if name.name_hint.startswith(_STOCK_NAME):
            changed[name] = _scan(device, *(str(each.dtype) for each in function.params))
    return changed


def _scan(device: Device, given: str, dtype: str) -> tirx.PrimFunc:
    """Cuts each row into chunks. One launch sums the chunks, and another scans each of them."""
    rows, length = tirx.Var("rows", "int64"), tirx.Var("length", "int64")
    source = tirx.decl_buffer([rows, length], given, "source", layout=None)
    result = tirx.decl_buffer([rows, length], dtype, "result", layout=None)
    code, threads = GpuCode(device, Scope({}, {}), dtype), device.limits.threads
    tiles = _divided_up(length, threads * _PER_THREAD)
    chunks = code.let("chunks", tirx.max(tirx.min(tiles, threads), 1))
    turns = code.let("turns", _divided_up(tiles, chunks))
    sums = code.array_sized("sums", working_type(dtype), tirx.max(rows, 1) * chunks)

    @contextmanager
    def launch() -> Iterator[_Block]:
        with code.launch_blocks(rows * chunks) as thread:
            row = code.let("row", tirx.truncdiv(thread.block, chunks))
            shared = code.array("partial", working_type(dtype), threads, "shared")
            yield _Block(code, source, turns, thread, row, thread.block - row * chunks, shared)

    # Loops of at most one step, since under an `if` TVM refuses to insert a kernel's barriers.
    with code.steps("once", tirx.min(chunks - 1, 1)), launch() as block:
        block.sum_into(sums)
    with code.steps("once", tirx.min(length, 1)), launch() as block:
        block.scan_into(result, sums)
    return host_function([source, result], code.finish())


def _divided_up(count: Expr, divisor: Expr | int) -> Expr:
    return tirx.truncdiv(count + divisor - 1, divisor)


@dataclass(frozen=True)
class _Block:
    """The threads that work on one chunk."""

    code: GpuCode
    source: Buffer
    turns: Expr
    """How many tiles a chunk has."""
    thread: Thread
    row: Expr
    chunk: Expr
    shared: Buffer

    def sum_into(self, sums: Buffer) -> None:
        code = self.code
        own = code.variable("own", self._zero)
        with code.steps("turn", self.turns) as turn:
            own.set(own.get() + self._running_sums(self._first(turn))[-1])
        _, total = self._across_threads(own.get())
        with code.when(self.thread.rank < 1):
            code.store(sums, self.thread.block, total)

    def scan_into(self, result: Buffer, chunk_sums: Buffer) -> None:
        """Writes the running sums of this chunk, starting from the sum of those before it."""
        code, rank = self.code, self.thread.rank
        earlier = load(chunk_sums, self.thread.block - self.chunk + rank)
        _, start = self._across_threads(tirx.if_then_else(rank < self.chunk, earlier, self._zero))
        carry = code.variable("carry", start)
        with code.steps("turn", self.turns) as turn:
            sums = self._running_sums(first := self._first(turn))
            before, total = self._across_threads(sums[-1])
            for at, own in enumerate(sums):
                with code.when(first + at < result.shape[1]):
                    value = (carry.get() + (before + own)).astype(result.dtype)
                    code.add(tirx.BufferStore(result, value, [self.row, first + at]))
            carry.set(carry.get() + total)

    @property
    def _zero(self) -> Expr:
        return tirx.const(0, str(self.shared.dtype))

    def _first(self, turn: Expr) -> Expr:
        code, tile = self.code, self.chunk * self.turns + turn
        return code.let("first", (tile * code.limits.threads + self.thread.rank) * _PER_THREAD)

    def _running_sums(self, first: Expr) -> list[Expr]:
        """The running sums of this thread's own elements, which begin at `first`."""
        source, sums = self.source, list[Expr]()
        for at in range(_PER_THREAD):
            element = source[self.row, first + at].astype(self.shared.dtype)
            value = tirx.if_then_else(first + at < source.shape[1], element, self._zero)
            sums.append(self.code.keep("sum", sums[-1] + value if sums else value))
        return sums

    def _across_threads(self, own: Expr) -> tuple[Expr, Expr]:
        """The sum of `own` over the threads of lower rank, and over all."""
        code, shared, rank = self.code, self.shared, self.thread.rank

        def behind(distance: int) -> Expr:
            value = load(shared, tirx.max(rank - distance, 0))
            return code.keep("behind", tirx.Select(rank >= distance, value, self._zero))

        code.store(shared, rank, own)
        for level in range((code.limits.threads - 1).bit_length()):
            code.barrier()
            addend = behind(2**level)
            code.barrier()
            code.store(shared, rank, load(shared, rank) + addend)
        code.barrier()
        before = behind(1)
        total = code.keep("total", load(shared, int64(code.limits.threads - 1)))
        code.barrier()
        return before, total
