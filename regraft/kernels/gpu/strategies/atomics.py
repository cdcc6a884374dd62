"""Reductions in any order: an atomic instruction where there is one, or compare-and-swap."""

from collections.abc import Sequence

from tvm import tirx

from regraft.indexing.integers.algebra import product
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.operations import Reduction, Scatter
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.code import GpuCode, address
from regraft.kernels.gpu.strategies.direct import write_directly
from regraft.kernels.gpu.vectors import Vectors

_WORD_BYTES = 4


def has_atomics_for(code: GpuCode, scatter: Scatter) -> Expr:
    """Whether atomics can be used. They work on whole words, so the tensor has to end on one."""
    if not code.device.has_atomics:
        return tirx.const(False)
    size = product(scatter.shape) * code.element.size
    return code.at_most(divide(size, _WORD_BYTES)[1], 0)


def reduce_atomically(code: GpuCode, scatter: Scatter) -> str:
    native = code.device.native_lanes(scatter.reduction, scatter.dtype)
    in_word = max(_WORD_BYTES // code.element.size, 1)
    moved = write_directly(code, scatter, write=write_atomically, max_lanes=native or in_word)
    return f"{'atomics' if native else 'compare-and-swap'}, {moved}"


def write_atomically(vectors: Vectors, scope: Scope, scatter: Scatter, value: Buffer) -> None:
    buffer, offset = scope.buffers[scatter.target.tensor], scope.value(scatter.target.offset)
    combine_atomically(vectors.code, scatter.reduction, buffer, offset, vectors.elements(value))


def combine_atomically(
    code: GpuCode, reduction: Reduction, buffer: Buffer, offset: Expr, values: Sequence[Expr]
) -> None:
    device, dtype = code.device, code.element.dtype
    if device.native_lanes(reduction, dtype):
        code.run(device.reduce(reduction, dtype, address(buffer, offset), values))
    else:
        _swap_until_settled(code, reduction, buffer, offset, values)


def _swap_until_settled(
    code: GpuCode, reduction: Reduction, buffer: Buffer, offset: Expr, values: Sequence[Expr]
) -> None:
    """A compare-and-swap loop. It compares words as integers, since a NaN never equals itself."""
    element, device = code.element, code.device
    dtype = f"uint{8 * max(element.size, _WORD_BYTES)}"
    per_word = max(_WORD_BYTES // element.size, 1)
    shape = [buffer.shape[0] // per_word]
    words = tirx.decl_buffer(shape, dtype, "words", scope=buffer.scope(), layout=None)
    code.add(tirx.DeclBuffer(words, data=tirx.buffer_data(buffer)))
    place = address(words, tirx.truncdiv(offset, per_word))

    seen = code.variable("seen", device.peek(place, dtype))
    is_pending = code.variable("is_pending", tirx.const(1, "int32"))
    with code.repeat_while(tirx.NE(is_pending.get(), 0)):
        old = new = code.let("old", seen.get())
        for lane, value in enumerate(values):
            shift = ((tirx.truncmod(offset, per_word) + lane) * 8 * element.size).astype(dtype)
            bits = code.variable("bits", (old >> shift).astype(element.bits))
            part = code.variable("part", tirx.reinterpret(element.storage, bits.get()))
            part.set(element.combine(reduction, part.get(), value))
            change = tirx.reinterpret(element.bits, part.get()) ^ bits.get()
            new = code.let("changed", new ^ (change.astype(dtype) << shift))
        # Most steps of a minimum or a maximum change nothing, and need no swap.
        with code.when(tirx.NE(new, old)):
            seen.set(device.compare_and_swap(place, old, new))
        is_pending.set(tirx.NE(seen.get(), old).astype("int32"))
