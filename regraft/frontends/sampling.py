"""Sampling an image at the points of a grid, as reads and arithmetic that fuse."""

import functools
import itertools
import math
from typing import NamedTuple

from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of


class Sampling(NamedTuple):
    mode: str
    """One of "nearest", "linear" or "cubic"."""
    padding: str
    """One of "zeros", "border" or "reflection"."""
    aligns_corners: bool


def sample(b: Builder, x: Expr, grid: Expr, how: Sampling) -> Expr:
    """A weighted sum of reads, one for each corner of the cell around a point."""
    given, dtype = dtype_of(x), accumulator(dtype_of(x))
    x, grid = (arrays.cast(b, each, dtype) for each in (x, grid))
    (batch, channels, *plane), points = dims(x), dims(grid)[1:-1]
    count = math.prod(points)
    grid = b.conform(grid, [batch, *points, len(plane)])
    grid = arrays.reshape(b, grid, [batch, 1, count, len(plane)])
    axes = []
    for axis, length in enumerate(plane):  # A point gives x before y.
        coordinates = b.emit(ops.getitem(grid, (..., -1 - axis)))
        at = _position(b, how, coordinates, length, len(plane))
        axes.append(_taps(b, how, at, length, math.prod(plane[axis + 1 :])))
    x, terms = arrays.reshape(b, x, [batch, channels, math.prod(plane)]), []
    for corner in itertools.product(*axes):
        offsets, weights, are_inside = zip(*corner, strict=True)
        at = b.emit(functools.reduce(relax.op.add, offsets))
        at = arrays.broadcast_to(b, at, [batch, channels, count])
        values = b.emit(ops.gather_elements(x, at, 2))
        if how.padding == "zeros":
            is_inside = functools.reduce(relax.op.logical_and, are_inside)
            values = relax.op.where(is_inside, values, constant(0, dtype))
        if how.mode != "nearest":
            values = relax.op.multiply(values, functools.reduce(relax.op.multiply, weights))
        terms.append(b.emit(values))
    total = arrays.cast(b, b.emit(functools.reduce(relax.op.add, terms)), given)
    return arrays.reshape(b, total, [batch, channels, *points])


def _position(b: Builder, how: Sampling, coordinate: Expr, length: Size, rank: int) -> Expr:
    """Where a coordinate lies along its axis, in elements."""
    zero, one, half, size = (arrays.cast(b, n, dtype_of(coordinate)) for n in (0, 1, 0.5, length))
    shifted, last = coordinate + one, b.emit(size - one)
    at = b.emit(shifted * half * last if how.aligns_corners else (shifted * size - one) * half)
    if how.mode == "cubic" or (how.padding == "zeros" and rank != 3):
        return at
    if how.padding == "border":
        at = b.emit(relax.op.minimum(relax.op.maximum(at, zero), last))
    # Where PyTorch puts a point that has no place. Its kernels for images and volumes differ.
    nowhere = size if how.padding == "zeros" else last if rank == 3 else zero
    return b.emit(relax.op.where(relax.op.isfinite(at), at, nowhere))


def _taps(
    b: Builder, how: Sampling, at: Expr, length: Size, stride: Size
) -> list[tuple[Expr, Expr, Expr]]:
    """For each read along one axis: its offset, its weight, and whether it lies inside."""
    dtype, mode = dtype_of(at), how.mode
    one, size = (arrays.cast(b, n, dtype) for n in (1, length))
    is_aligned, reflects = how.aligns_corners, how.padding == "reflection"
    first = b.emit(relax.op.round(at) if mode == "nearest" else relax.op.floor(at))
    fraction, taps = b.emit(at - first), []
    for step in range(-1, 3) if mode == "cubic" else range(1 if mode == "nearest" else 2):
        tap = b.emit(first + constant(step, dtype))
        # Far from the image, `tap` rounds to `first` whatever the step.
        distance = b.emit(relax.op.abs(fraction - constant(step, dtype)))
        weight = cubic_weight(distance, -0.75) if mode == "cubic" else one - distance
        is_inside = relax.op.logical_and(tap >= constant(0, dtype), tap < size)
        index = _index_within(b, tap, length, reflects, is_aligned)
        offset = index * arrays.cast(b, stride, "int64")
        taps.append((b.emit(offset), b.emit(weight), b.emit(is_inside)))
    return taps


def cubic_weight(distance: Expr, slope: float) -> Expr:
    """The weight of a sample at this distance, by Keys' cubic convolution kernel."""
    one, four, five, eight, a, a2, a3 = (
        constant(n, dtype_of(distance)) for n in (1, 4, 5, 8, slope, slope + 2, slope + 3)
    )
    near = (a2 * distance - a3) * distance * distance + one
    far = a * (((distance - five) * distance + eight) * distance - four)
    return relax.op.where(relax.op.less_equal(distance, one), near, far)


def _index_within(b: Builder, tap: Expr, length: Size, reflects: bool, is_aligned: bool) -> Expr:
    """An index that is mirrored or clamped into the axis, even if `tap` is NaN."""
    far = constant(2.0**40, dtype_of(tap))
    index = relax.op.astype(relax.op.where(tap > -far, relax.op.minimum(tap, far), -far), "int64")
    if reflects:
        period = b.most(2 * length - 2 * int(is_aligned), 1)
        index = b.emit(relax.op.floor_mod(index, arrays.cast(b, period, "int64")))
        index = relax.op.minimum(
            index, arrays.cast(b, period - int(not is_aligned), "int64") - index
        )
    last = arrays.cast(b, length - 1, "int64")
    return b.emit(relax.op.maximum(relax.op.minimum(index, last), constant(0, "int64")))
