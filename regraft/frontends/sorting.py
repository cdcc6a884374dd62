"""Sorting, and finding equal elements by sorting. A NaN sorts after infinity and equals nothing."""

import math
from typing import NamedTuple

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float8
from regraft.frontends.errors import ModelError
from regraft.indexing.integers.slices import Window


def order_of(b: Builder, x: Expr, axis: int, descending: bool = False) -> Expr:
    """The positions along an axis in sorted order. The sort is stable."""
    if arrays.is_empty(dims(x)):
        return arrays.full(b, dims(x), 0, "int64")
    return b.emit(relax.op.argsort(_comparable(b, x), axis, descending, "int64"))


def top_k(b: Builder, x: Expr, axis: int, k: Size, largest: bool) -> list[Expr]:
    """The first `k` values along an axis in sorted order, and their positions."""
    b.require(k <= dims(x)[axis])
    if isinstance(k, int) and not arrays.is_empty([k, *dims(x)]):
        order = b.emit(relax.op.topk(_comparable(b, x), k, axis, "indices", largest, "int64"))
    else:
        order = arrays.narrow(b, order_of(b, x, axis, largest), axis, Window(0, k))
    return [b.emit(ops.gather_elements(x, order, axis)), order]


def _comparable(b: Builder, x: Expr) -> Expr:
    return arrays.cast(b, x, "float32") if is_float8(dtype_of(x)) else x


def ranks_of(b: Builder, x: Expr) -> Expr:
    """For each element, how many distinct values are smaller."""
    flat = arrays.reshape(b, x, [-1])
    order = order_of(b, flat, 0)
    ranks = runs_of(b, b.emit(ops.take(flat, order)))
    unsorted = ops.setitem(arrays.full(b, dims(flat), 0, "int64"), order, ranks)
    return arrays.reshape(b, b.emit(unsorted), dims(x))


def ranks_of_slices(b: Builder, x: Expr, axis: int) -> Expr:
    """Like `ranks_of` for the slices along an axis, in lexicographic order."""
    others = [other for other in range(x.ty.ndim) if other != axis]
    count, width = dims(x)[axis], b.simplify(math.prod(dims(x)[other] for other in others))
    if not isinstance(width, int):
        raise ModelError("the size of the slices that it compares has to be fixed")
    if width == 0:
        return arrays.full(b, [count], 0, "int64")
    ranks = ranks_of(b, arrays.reshape(b, arrays.permute(b, x, [axis, *others]), [count, width]))
    # Each round ranks pairs of neighbouring columns, and so halves their number.
    while width > 1:
        radix = arrays.cast(b, count * width, "int64")
        ranks, width = arrays.pad(b, ranks, 1, 0, width % 2, 0), (width + 1) // 2
        high, low = (arrays.narrow(b, ranks, 1, Window(first, width, 2)) for first in (0, 1))
        ranks = ranks_of(b, b.emit(high * radix + low))
    return arrays.reshape(b, ranks, [count])


def runs_of(b: Builder, x: Expr) -> Expr:
    """For each element of a vector, the number of the run of equal elements that it is in."""
    x = arrays.cast(b, x, "uint8") if dtype_of(x) == "bool" else x
    positions = arrays.ramp(b, 0, dims(x)[0])
    before = b.emit(ops.take(x, arrays.ramp(b, -1, dims(x)[0])))
    differs = arithmetic.apply(b, relax.op.not_equal, x, before)
    return _count_so_far(b, relax.op.logical_and(differs, positions > constant(0, "int64")))


def first_equal(b: Builder, groups: Expr) -> Expr:
    """For each element of a vector of ranks or runs, the position of the first of its group."""
    return b.emit(ops.take(_first_positions(b, groups, dims(groups)[0]), groups))


def in_order_of_appearance(b: Builder, groups: Expr) -> Expr:
    """The same groups, numbered as they first occur."""
    first = first_equal(b, groups)
    seen = _count_so_far(b, relax.op.equal(first, arrays.ramp(b, 0, dims(groups)[0])))
    return b.emit(ops.take(seen, first) - constant(1, "int64"))


class Groups(NamedTuple):
    """Where each group first occurs, and how often."""

    firsts: Expr
    counts: Expr


def summary_of(b: Builder, groups: Expr) -> Groups:
    count = arrays.read_bound(b, groups, "distinct")
    counts = ops.setitem(arrays.full(b, [count], 0, "int64"), groups, 1, "add")
    return Groups(_first_positions(b, groups, count), b.emit(counts))


def _first_positions(b: Builder, groups: Expr, count: Size) -> Expr:
    beyond = arrays.full(b, [count], 2**62, "int64")
    return b.emit(ops.setitem(beyond, groups, arrays.ramp(b, 0, dims(groups)[0]), "min"))


def _count_so_far(b: Builder, flags: Expr) -> Expr:
    return arrays.scan(b, relax.op.cumsum, arrays.cast(b, b.emit(flags), "int64"), 0)
