"""Many values added into few elements, whose atomics would queue up in the device's cache.

Each block keeps sums of its own in shared memory, and adds them to the result when it is done.
"""

from dataclasses import replace

from tvm import tirx

from regraft.indexing.algebra import product
from regraft.indexing.operations import Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.elements import Element
from regraft.kernels.gpu.atomics import combine_atomically, write_atomically
from regraft.kernels.gpu.program import Program, Thread, divide_up, load
from regraft.kernels.gpu.pushing import keep_all, push_tile
from regraft.kernels.gpu.vectors import Vectors

# A block's own sums pay for being cleared and merged once it adds so many values to each.
_VALUES_PER_SUM = 8
_MIN_TURNS = 4


def is_crowded(program: Program, scatter: Scatter) -> Expr:
    size, limits = product(scatter.shape), program.limits
    is_small = isinstance(size, int) and 0 < size <= limits.shared_elements
    if not is_small or scatter.reduction != "add" or program.element.size < 4:
        return tirx.const(False)
    return program.at_most(limits.resident_threads, scatter.iterations)


def sum_by_block(program: Program, scatter: Scatter) -> str:
    size, element = product(scatter.shape), program.element
    assert isinstance(size, int)
    grid = program.grid(scatter.loops)
    grid = replace(grid, turns=max(_VALUES_PER_SUM * size // grid.tile, _MIN_TURNS))

    def add_to_sums(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
        buffers = {**scope.buffers, scatter.target.tensor: sums}
        write_atomically(vectors, replace(scope, buffers=buffers), scatter, value)

    with program.launch(grid) as thread:
        sums = program.array("sums", element.storage, size, "shared")
        with program.together("sum", size, thread) as at:
            program.store(sums, at, tirx.reinterpret(element.storage, _empty_sum(element)))
        program.barrier()
        with program.steps("turn", program.scope.value(grid.turns)) as turn:
            worker = Thread(thread.block * grid.turns + turn, thread.rank)
            push_tile(program, scatter, grid, worker, keep_all(grid, worker), add_to_sums)
        program.barrier()
        _merge(program, sums, size, program.scope.buffers[scatter.target.tensor], thread)
    return "atomics on each block's own sums, elements"


def _empty_sum(element: Element) -> Expr:
    """As bits. For floats it is -0.0, since adding 0.0 would change a -0.0."""
    sign = tirx.const(int(element.is_float), element.bits)
    return sign << tirx.const(8 * element.size - 1, element.bits)


def _merge(program: Program, sums: Buffer, size: int, result: Buffer, thread: Thread) -> None:
    element, threads = program.element, program.limits.threads
    with program.steps("sum", program.scope.value(divide_up(size, threads))) as step:
        at = step * threads + thread.rank
        with program.when(at < size):
            total = program.let("total", load(sums, at))
            with program.when(tirx.NE(tirx.reinterpret(element.bits, total), _empty_sum(element))):
                combine_atomically(program, "add", result, at, [total])
