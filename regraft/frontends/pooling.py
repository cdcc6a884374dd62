"""Finds the positions of a pooling's maxima. Relax's pooling gives only their values."""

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
    rank = len(windows)
    outer, lengths = dims(x)[:-rank], dims(x)[-rank:]
    table = constant(0, "int64")
    for axis, (length, window) in enumerate(zip(lengths, windows, strict=True)):
        others = [other for other in range(2 * rank) if other % rank != axis]
        taps = arrays.unsqueeze(b, _taps(b, length, window), others)
        table = b.emit(table * arrays.cast(b, length, "int64") + taps)
    counts, size = [each.places for each in windows], math.prod(each.size for each in windows)
    table = arrays.reshape(b, table, [*counts, size])
    seen = b.emit(ops.take(arrays.reshape(b, x, [*outer, math.prod(lengths)]), table, len(outer)))
    last = seen.ty.ndim - 1
    chosen = arithmetic.position_of(b, relax.op.max, seen, last, True)
    if is_float(dtype_of(x)):
        is_nan = arithmetic.apply(b, relax.op.not_equal, seen, seen)
        nans = arrays.cast(b, is_nan, "int64") * arrays.ramp(b, 0, size)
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
