"""Reductions in any order: an atomic instruction where there is one, or compare-and-swap."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from regraft.indexing.access import Result
from regraft.indexing.algebra import product
from regraft.indexing.arithmetic import divide
from regraft.indexing.operations import Reduction, Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.program import Program, Thread, address, divide_up, load
from regraft.kernels.gpu.pushing import keep_all, push, push_tile
from regraft.kernels.gpu.vectors import Vectors

_WORD_BYTES = 4

# A block's own sums pay for being cleared and merged once it adds so many values to each.
_VALUES_PER_SUM = 8
_MIN_TILES_PER_BLOCK = 4


def has_atomics_for(program: Program, scatter: Scatter) -> Expr:
    """A narrow element is swapped with its whole word, which must not stick out of the tensor."""
    if not program.device.has_atomics:
        return tirx.const(False)
    size = product(scatter.shape) * program.element.size
    return program.at_most(divide(size, _WORD_BYTES)[1], 0)


def reduce_atomically(program: Program, scatter: Scatter) -> str:
    native = program.device.native_lanes(scatter.reduction, scatter.dtype)
    in_word = max(_WORD_BYTES // program.element.size, 1)

    def directly() -> str:
        moved = push(program, scatter, write=_write, max_lanes=native or in_word)
        return f"{'atomics' if native else 'compare-and-swap'}, {moved}"

    return program.choose(
        _is_crowded(program, scatter), lambda: _sum_by_block(program, scatter), directly
    )


def _write(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
    buffer, offset = scope.buffers[scatter.target.tensor], scope.value(scatter.target.offset)
    _combine(vectors.program, scatter.reduction, buffer, offset, vectors.elements(value))


def _combine(
    program: Program, reduction: Reduction, buffer: Buffer, offset: Expr, values: Sequence[Expr]
) -> None:
    device, dtype = program.device, program.element.dtype
    if device.native_lanes(reduction, dtype):
        program.run(device.reduce(reduction, dtype, address(buffer, offset), values))
    else:
        _swap_until_settled(program, reduction, buffer, offset, values)


def _swap_until_settled(
    program: Program, reduction: Reduction, buffer: Buffer, offset: Expr, values: Sequence[Expr]
) -> None:
    """Words are compared as integers, since a NaN would never equal itself."""
    element, device = program.element, program.device
    dtype = f"uint{8 * max(element.size, _WORD_BYTES)}"
    per_word = max(_WORD_BYTES // element.size, 1)
    words = tirx.decl_buffer(
        [buffer.shape[0] // per_word], dtype, "words", scope=buffer.scope(), layout=None
    )
    program.add(tirx.DeclBuffer(words, data=tirx.buffer_data(buffer)))
    place = address(words, tirx.truncdiv(offset, per_word))

    seen = program.variable("seen", device.peek(place, dtype))
    is_pending = program.variable("is_pending", tirx.const(1, "int32"))
    with program.repeat_while(tirx.NE(is_pending.get(), 0)):
        old = new = program.let("old", seen.get())
        for lane, value in enumerate(values):
            shift = ((tirx.truncmod(offset, per_word) + lane) * 8 * element.size).astype(dtype)
            bits = program.variable("bits", (old >> shift).astype(element.bits))
            part = program.variable("part", tirx.reinterpret(element.storage, bits.get()))
            part.set(element.combine(reduction, part.get(), value))
            change = tirx.reinterpret(element.bits, part.get()) ^ bits.get()
            new = program.let("changed", new ^ (change.astype(dtype) << shift))
        # Most steps of a minimum or a maximum change nothing, and need no swap.
        with program.when(tirx.NE(new, old)):
            seen.set(device.compare_and_swap(place, old, new))
        is_pending.set(tirx.NE(seen.get(), old).astype("int32"))


def _is_crowded(program: Program, scatter: Scatter) -> Expr:
    """Whether many values go to few sums, whose atomics would queue up in the device's cache."""
    size, limits = product(scatter.shape), program.limits
    is_small = isinstance(size, int) and 0 < size <= limits.shared_elements
    if not is_small or scatter.reduction != "add" or program.element.size < _WORD_BYTES:
        return tirx.const(False)
    return program.at_most(limits.resident_threads + _VALUES_PER_SUM * size, scatter.iterations)


def _sum_by_block(program: Program, scatter: Scatter) -> str:
    size, element = product(scatter.shape), program.element
    result = Result(scatter.shape, scatter.dtype)
    grid = program.grid(scatter.loops)
    tiles = divide_up(_VALUES_PER_SUM * size, grid.tile)
    assert isinstance(tiles, int)
    tiles = max(tiles, _MIN_TILES_PER_BLOCK)
    # Adding -0.0 changes nothing, whereas 0.0 would turn a -0.0 into itself.
    nothing = tirx.const(1, element.bits) << tirx.const(8 * element.size - 1, element.bits)
    nothing = nothing if element.is_float else tirx.const(0, element.bits)

    with program.launch(grid, tiles) as thread:
        sums = program.array("sums", element.storage, size, "shared")
        with program.together("sum", size, thread) as at:
            program.store(sums, at, tirx.reinterpret(element.storage, nothing))
        program.barrier()

        def add_to_sums(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
            _write(vectors, replace(scope, buffers={**scope.buffers, result: sums}), scatter, value)

        with program.steps("tile", program.scope.value(tiles)) as tile:
            turn = Thread(thread.block * tiles + tile, thread.rank)
            push_tile(program, scatter, grid, turn, keep_all(grid, turn), add_to_sums)
        program.barrier()
        with program.steps("sum", program.scope.value(divide_up(size, grid.threads))) as step:
            at = step * grid.threads + thread.rank
            with program.when(at < size):
                total = program.let("total", load(sums, at))
                with program.when(tirx.NE(tirx.reinterpret(element.bits, total), nothing)):
                    _combine(program, "add", program.scope.buffers[result], at, [total])
    return "atomics on each block's own sums, elements"
