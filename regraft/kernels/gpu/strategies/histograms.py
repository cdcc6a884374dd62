"""Many values added into few elements, whose atomics would queue up in the device's cache.

Each block keeps sums of its own in shared memory, and adds them to the result when it is done.
There a float is added by a swap loop, so a block keeps as many copies of the sums as have room.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from regraft.indexing.integers.algebra import product
from regraft.indexing.operations import Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.elements import Element
from regraft.kernels.gpu.code import GpuCode, Thread, divide_up, load
from regraft.kernels.gpu.strategies.atomics import combine_atomically
from regraft.kernels.gpu.strategies.direct import keep_all, write_tile
from regraft.kernels.gpu.vectors import Vectors

# A block's own sums pay for being cleared and merged once it adds this many values to each.
_VALUES_PER_SUM = 8
_MIN_TURNS = 4


def is_crowded(code: GpuCode, scatter: Scatter) -> Expr:
    """Whether a chip's worth of values is added into a result that fits in shared memory."""
    size, limits = product(scatter.shape), code.limits
    is_small = isinstance(size, int) and 0 < size <= limits.shared_elements
    if not is_small or scatter.reduction != "add" or code.element.size < 4:
        return tirx.const(False)
    return code.at_most(limits.resident_threads, scatter.iterations)


def sum_by_block(code: GpuCode, scatter: Scatter) -> str:
    size, element = product(scatter.shape), code.element
    assert isinstance(size, int)
    grid = code.grid(scatter.loops)
    grid = replace(grid, turns=max(_VALUES_PER_SUM * size // grid.tile, _MIN_TURNS))

    stride = size | 1  # So that the copies of one sum lie in different banks.
    room = min(code.limits.shared_elements // stride, code.limits.threads)
    copies = 1 << max(room.bit_length() - 1, 0)

    def add_to_sums(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
        at = tirx.truncmod(thread.rank, copies) * stride + scope.value(scatter.target.offset)
        combine_atomically(code, "add", sums, at, vectors.elements(value))

    with code.launch(grid) as thread:
        sums = code.array("sums", element.storage, copies * stride, "shared")
        with _each_sum(code, copies * stride, thread) as at:
            code.store(sums, at, tirx.reinterpret(element.storage, _empty_sum(element)))
        with code.steps("turn", code.scope.value(grid.turns)) as turn:
            worker = replace(thread, block=thread.block * grid.turns + turn)
            write_tile(code, scatter, grid, worker, keep_all(grid, worker), add_to_sums)
        code.barrier()
        _add_up_copies(code, sums, copies, stride, thread)
        _merge(code, sums, size, code.scope.buffers[scatter.target.tensor], thread)
    return "atomics on each block's own sums, elements"


def _empty_sum(element: Element) -> Expr:
    """The bits of an empty sum. For floats it is -0.0, since adding 0.0 would change a -0.0."""
    sign = tirx.const(int(element.is_float), element.bits)
    return sign << tirx.const(8 * element.size - 1, element.bits)


@contextmanager
def _each_sum(code: GpuCode, count: int, thread: Thread) -> Iterator[Expr]:
    """A loop shared among the threads of a block, in which each iteration runs once.

    Each step ends with a barrier. TVM would add one itself, and fails to under a host's `if`.
    """
    threads = code.limits.threads
    with code.steps("sum", code.scope.value(divide_up(count, threads))) as step:
        at = step * threads + thread.rank
        with code.when(at < count):
            yield at
        code.barrier()


def _add_up_copies(code: GpuCode, sums: Buffer, copies: int, stride: int, thread: Thread) -> None:
    """Add the upper half of the copies to the lower, until one is left."""
    while copies := copies // 2:
        with _each_sum(code, copies * stride, thread) as at:
            low, high = load(sums, at), load(sums, at + copies * stride)
            code.store(sums, at, code.element.combine("add", low, high))


def _merge(code: GpuCode, sums: Buffer, size: int, result: Buffer, thread: Thread) -> None:
    element = code.element
    with _each_sum(code, size, thread) as at:
        total = code.let("total", load(sums, at))
        with code.when(tirx.NE(tirx.reinterpret(element.bits, total), _empty_sum(element))):
            combine_atomically(code, "add", result, at, [total])
