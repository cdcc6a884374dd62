"""Reductions in any order: an atomic instruction where there is one, or compare-and-swap."""

from collections.abc import Sequence

from tvm import tirx

from regraft.indexing.algebra import product
from regraft.indexing.arithmetic import divide
from regraft.indexing.operations import Reduction, Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.program import Program, address
from regraft.kernels.gpu.pushing import push
from regraft.kernels.gpu.vectors import Vectors

_WORD_BYTES = 4


def has_atomics_for(program: Program, scatter: Scatter) -> Expr:
    """A narrow element is swapped with its whole word, which must not stick out of the tensor."""
    if not program.device.has_atomics:
        return tirx.const(False)
    size = product(scatter.shape) * program.element.size
    return program.at_most(divide(size, _WORD_BYTES)[1], 0)


def reduce_atomically(program: Program, scatter: Scatter) -> str:
    native = program.device.native_lanes(scatter.reduction, scatter.dtype)
    in_word = max(_WORD_BYTES // program.element.size, 1)
    moved = push(program, scatter, write=write_atomically, max_lanes=native or in_word)
    return f"{'atomics' if native else 'compare-and-swap'}, {moved}"


def write_atomically(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
    buffer, offset = scope.buffers[scatter.target.tensor], scope.value(scatter.target.offset)
    combine_atomically(vectors.program, scatter.reduction, buffer, offset, vectors.elements(value))


def combine_atomically(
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
    shape = [buffer.shape[0] // per_word]
    words = tirx.decl_buffer(shape, dtype, "words", scope=buffer.scope(), layout=None)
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
