"""Operators on segments, which Relax lacks, written in the loop IR.

Segment i of a tensor runs from `edges[i]` to `edges[i + 1]`. Its items are combined in order.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tvm
from tvm import relax

from regraft.frontends import arrays
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, Size, constant, dims
from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Offsets,
    Outside,
    Tensor,
    checked,
    loops_over,
)
from regraft.indexing.combiners import first_or_greater, reducing
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.nonlinear import minimum
from regraft.indexing.operations import Gather
from regraft.indexing.reference import identity
from regraft.indexing.scalars import (
    Reduction,
    Scalar,
    apply,
    cast,
    folded,
    integer,
    number,
    reduced,
)


def edges_of(b: Builder, offsets: Expr, length: Size, starts_at_zero: bool = False) -> Expr:
    """Appends `length` to the last axis of `offsets`. A negative or falling offset raises."""
    if (known := _known_edges(offsets, length, starts_at_zero)) is not None:
        return known
    end = arrays.full(b, [*dims(offsets)[:-1], 1], length, "int64")
    edges = b.emit(relax.op.concat([arrays.cast(b, offsets, "int64"), end], -1))
    return b.emit_loops("checked_offsets", partial(_checked, starts_at_zero), edges)


def _known_edges(offsets: Expr, length: Size, starts_at_zero: bool) -> Expr | None:
    """Constant offsets that are in order need no check when the model runs."""
    if not isinstance(offsets, tvm.ir.GenericConst) or not isinstance(length, int):
        return None
    array = offsets.value.numpy().astype("int64")
    edges = np.concatenate([array, np.full((*array.shape[:-1], 1), length)], -1)
    if (edges < 0).any() or (np.diff(edges) < 0).any() or (starts_at_zero and edges[..., 0].any()):
        return None
    return constant(edges, "int64")


def _checked(starts_at_zero: bool, edges: Tensor) -> Gather:
    """Copies offsets, and raises on one that exceeds the next.

    If the next is itself out of range, the error names that one instead.
    """
    *outer, at = loops = loops_over(edges.shape)
    last, zero = at.extent - 1, number(0, "int64")
    own, after, end = (Access.at(edges, [*outer, x]) for x in (at, minimum(at + 1, last), last))
    limit: Scalar = apply("where", apply("less", after, zero), end, apply("minimum", after, end))
    if starts_at_zero:
        limit = apply("where", apply("equal", integer(at), zero), zero, limit)
    guard = Coordinate(Load(edges, own.offset), Computed(limit) + 1, False, Outside.DISORDER)
    return Gather(edges.shape, loops, Access(Offsets(), guard, (guard,)))


def _bounds(edges: Tensor, positions: Sequence[Index]) -> list[Index]:
    begin = Access.at(edges, positions).offset
    return [Load(edges, begin), Load(edges, begin + 1)]


def _combined(
    how: Reduction, start: Scalar, item: Callable[[Loop], Scalar], size: Index, bounds: list[Index]
) -> Scalar:
    return folded(reducing(how, start.dtype, False), [start], size, lambda j: [item(j)], bounds)[0]


def _mean(total: Scalar, count: Scalar, least: int) -> Scalar:
    return apply(
        "divide", total, cast(apply("maximum", count, number(least, "int64")), total.dtype)
    )


def reduce_segments(
    x: Tensor, edges: Tensor, *, how: Reduction, initial: float | None, is_mean: bool
) -> Gather:
    """Reduces each segment but the last, along the axis of `x` at which `edges` has its last."""
    axis, dtype = len(edges.shape) - 1, accumulator(x.dtype)
    shape = (*x.shape[:axis], edges.shape[-1] - 2, *x.shape[axis + 1 :])
    loops = loops_over(shape)
    begin, end = bounds = _bounds(edges, loops[: axis + 1])

    def item(j: Loop) -> Scalar:
        return cast(Access.at(x, [*loops[:axis], j, *loops[axis + 1 :]]), dtype)

    start = number(identity(how, dtype) if initial is None else initial, dtype)
    total = _combined(how, start, item, x.shape[axis], bounds)
    # Without `initial`, the mean of nothing is 0 / 0.
    total = _mean(total, integer(end - begin), int(initial is not None)) if is_mean else total
    return Gather(shape, loops, cast(total, x.dtype))


def reduce_slices(
    x: Tensor, begins: Tensor, ends: Tensor, mask: Tensor | None = None, *, how: Reduction
) -> Gather:
    """Reduces the rows of each `x[begins[i] : ends[i]]` that `mask` sets. Halves give float32."""
    dtype = accumulator(x.dtype)
    segment, *within = loops = loops_over(shape := (*begins.shape, *x.shape[1:]))
    nothing = number(identity(how, dtype), dtype)

    def item(j: Loop) -> Scalar:
        value = cast(Access.at(x, [j, *within]), dtype)
        return value if mask is None else apply("where", Access(mask, j), value, nothing)

    bounds: list[Index] = [Load(begins, segment), Load(ends, segment)]
    return Gather(shape, loops, _combined(how, nothing, item, x.shape[0], bounds))


def pool_bags(
    table: Tensor,
    indices: Tensor,
    edges: Tensor,
    weights: Tensor | None = None,
    *,
    mode: str,
    padding: int,
    has_last_offset: bool,
) -> Gather:
    """The "sum", "mean" or "max" of each bag's rows, without those whose index is `padding`.

    With `has_last_offset`, the indices after that offset are in no bag. An empty bag gives zeros.
    """
    (rows, width), [size], dtype = table.shape, indices.shape, accumulator(table.dtype)
    bag, column = loops = loops_over(shape := (edges.shape[0] - 1 - has_last_offset, width))
    nothing, bounds = number(0, dtype), _bounds(edges, [bag])

    def is_counted(j: Loop) -> Scalar:
        is_padding = apply("equal", integer(Load(indices, j)), number(padding, "int64"))
        return apply("invert", is_padding) if padding >= 0 else number(True, "bool")

    def row(j: Loop) -> Scalar:
        value = cast(Access.at(table, [checked(Load(indices, j), rows, False), column]), dtype)
        if weights is not None:
            value = apply("multiply", value, cast(Access(weights, j), dtype))
        return apply("where", is_counted(j), value, nothing) if padding >= 0 else value

    if mode == "max":
        total: Scalar = folded(
            first_or_greater(dtype),
            [nothing, number(0, "int32")],
            size,
            lambda j: [row(j), cast(is_counted(j), "int32")],
            bounds,
        )[0]
    else:
        total = _combined("add", nothing, row, size, bounds)
    if mode == "mean":
        zero = number(0, "int64")
        counted = _combined("add", zero, lambda j: cast(is_counted(j), "int64"), size, bounds)
        total = _mean(total, counted if padding >= 0 else integer(bounds[1] - bounds[0]), 1)
    return Gather(shape, loops, cast(total, table.dtype))


def multiply_by_group(x: Tensor, weights: Tensor, groups: Tensor) -> Gather:
    """Row i of `x` times the matrix `weights[groups[i]]`."""
    (count, depth, width), dtype = weights.shape, accumulator(x.dtype)
    row, column = loops = loops_over(shape := (x.shape[0], width))
    group = checked(Load(groups, row), count, wraps=False)

    def term(k: Sequence[Loop]) -> Scalar:
        left, right = Access.at(x, [row, *k]), Access.at(weights, [group, *k, column])
        return apply("multiply", cast(left, dtype), cast(right, dtype))

    return Gather(shape, loops, cast(reduced("add", [depth], term), x.dtype))


def multiply_segments(x: Tensor, y: Tensor, edges: Tensor) -> Gather:
    """For each segment but the last, those columns of `x` times those rows of `y`."""
    (count, depth), dtype = x.shape, accumulator(x.dtype)
    segment, row, column = loops = loops_over(shape := (edges.shape[0] - 2, count, y.shape[1]))

    def term(k: Loop) -> Scalar:
        left, right = Access.at(x, [row, k]), Access.at(y, [k, column])
        return apply("multiply", cast(left, dtype), cast(right, dtype))

    total = _combined("add", number(0, dtype), term, depth, _bounds(edges, [segment]))
    return Gather(shape, loops, cast(total, x.dtype))
