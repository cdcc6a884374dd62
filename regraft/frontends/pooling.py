"""Maximum pooling as a gather, for what Relax's lacks: positions, and windows of varying size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float


class Sliding(NamedTuple):
    """How a window moves along one axis. `places` is the length of the result there."""

    places: Size
    size: int
    stride: int
    padding: int
    dilation: int


def positions_of_maxima(b: Builder, x: Expr, windows: Sequence[Sliding]) -> Expr:
    """The first maximum or the last NaN in each window over the last axes, counted row by row."""
    pairs = zip(dims(x)[-len(windows) :], windows, strict=True)
    return _positions(b, *_windows(b, x, [_taps(b, length, window) for length, window in pairs]))


def adaptive_maxima(b: Builder, x: Expr, counts: Sequence[int]) -> list[Expr]:
    """The maxima and their positions, in `counts` windows that cover each of the last axes."""
    pairs = zip(dims(x)[-len(counts) :], counts, strict=True)
    seen, table = _windows(b, x, [_adaptive_taps(b, length, count) for length, count in pairs])
    return [arithmetic.reduce(b, relax.op.max, seen, [-1], False), _positions(b, seen, table)]


def _windows(b: Builder, x: Expr, taps: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The elements of each window along a new last axis, and their flat positions.

    `taps` has a matrix for each pooled axis, with the positions that each window reads there.
    """
    rank = len(taps)
    outer, lengths = dims(x)[:-rank], dims(x)[-rank:]
    table = constant(0, "int64")
    for axis, (length, own) in enumerate(zip(lengths, taps, strict=True)):
        others = [other for other in range(2 * rank) if other % rank != axis]
        table = b.emit(table * arrays.cast(b, length, "int64") + arrays.unsqueeze(b, own, others))
    counts, sizes = zip(*map(dims, taps), strict=True)
    table = arrays.reshape(b, table, [*counts, math.prod(sizes)])
    flat = arrays.reshape(b, x, [*outer, math.prod(lengths)])
    return b.emit(ops.take(flat, table, len(outer))), table


def _positions(b: Builder, seen: Expr, table: Expr) -> Expr:
    last = seen.ty.ndim - 1
    chosen = arithmetic.position_of(b, relax.op.max, seen, last, True)
    if is_float(dtype_of(seen)):
        is_nan = arithmetic.apply(b, relax.op.not_equal, seen, seen)
        nans = arrays.cast(b, is_nan, "int64") * arrays.ramp(b, 0, dims(seen)[last])
        chosen = b.emit(relax.op.maximum(chosen, relax.op.max(nans, last, True)))
    found = ops.gather_elements(arrays.broadcast_to(b, table, dims(seen)), chosen, last)
    return arrays.squeeze(b, b.emit(found), [last])


def _taps(b: Builder, length: Size, window: Sliding) -> Expr:
    """The positions that each window reads. One in the padding repeats the nearest that is not."""
    starts = arrays.unsqueeze(b, arrays.ramp(b, -window.padding, window.places, window.stride), [1])
    gap, end = constant(window.dilation, "int64"), arrays.cast(b, length - 1, "int64")
    first, last = -relax.op.floor_divide(starts, gap), relax.op.floor_divide(end - starts, gap)
    steps = relax.op.maximum(relax.op.minimum(arrays.ramp(b, 0, window.size), last), first)
    return b.emit(relax.op.minimum(starts + steps * gap, end))


def _adaptive_taps(b: Builder, length: Size, count: int) -> Expr:
    """The positions that each window reads. A short window repeats its last."""
    b.require(length > 0)
    size, divisor, one = (arrays.cast(b, each, "int64") for each in (length, count, 1))
    edges = b.emit(arrays.unsqueeze(b, arrays.ramp(b, 0, count), [1]) * size)
    first, last = (relax.op.floor_divide(at, divisor) for at in (edges, edges + size - one))
    longest = b.named(b.simplify((length + 2 * count - 2) // count))
    return b.emit(relax.op.minimum(first + arrays.ramp(b, 0, longest), last))
