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


class Groups(NamedTuple):
    """The groups of equal elements in a vector."""

    firsts: Expr
    """Where each group first occurs."""
    numbers: Expr
    """Which group each element is in."""
    counts: Expr


def runs_in(b: Builder, x: Expr) -> Groups:
    """The runs of equal elements."""
    begins = _begins_a_run(b, x)
    (starts,) = arrays.nonzero(b, begins)
    length = arrays.reshape(b, arrays.cast(b, dims(x)[0], "int64"), [1])
    ends = arrays.narrow(b, arrays.concat(b, [starts, length], 0), 0, Window(1, dims(starts)[0]))
    return Groups(starts, _run_numbers(b, begins), b.emit(ends - starts))


def distinct_in(b: Builder, x: Expr) -> Groups:
    """The distinct values, in sorted order."""
    order = order_of(b, x, 0)
    starts, numbers, counts = runs_in(b, b.emit(ops.take(x, order)))
    return Groups(b.emit(ops.take(order, starts)), _placed(b, numbers, order), counts)


def in_order_of_appearance(b: Builder, groups: Groups) -> Groups:
    order = order_of(b, groups.firsts, 0)
    renumbered = _placed(b, arrays.ramp(b, 0, dims(order)[0]), order)
    firsts, counts = (b.emit(ops.take(each, order)) for each in (groups.firsts, groups.counts))
    return Groups(firsts, b.emit(ops.take(renumbered, groups.numbers)), counts)


def keys_of_slices(b: Builder, x: Expr, axis: int) -> Expr:
    """A vector whose elements compare as the slices along an axis do, lexicographically."""
    x = arrays.move_axis(b, x, axis, 0)
    count, width = dims(x)[0], b.simplify(math.prod(dims(x)[1:]))
    if not isinstance(width, int):
        raise ModelError("the size of the slices that it compares has to be fixed")
    if width == 0:
        return arrays.full(b, [count], 0, "int64")
    keys = arrays.reshape(b, x, [count, width])
    # Each round joins the ranks of neighbouring columns, and so halves their number.
    while width > 1:
        radix = arrays.cast(b, count * width, "int64")
        ranks, width = arrays.pad(b, _ranks(b, keys), 1, 0, width % 2, 0), (width + 1) // 2
        high, low = (arrays.narrow(b, ranks, 1, Window(first, width, 2)) for first in (0, 1))
        keys = b.emit(high * radix + low)
    return arrays.reshape(b, keys, [count])


def first_equal(b: Builder, x: Expr) -> Expr:
    """For each element of a vector, the position of the first that equals it."""
    ranks, positions = _ranks(b, x), arrays.ramp(b, 0, dims(x)[0])
    firsts = ops.setitem(arrays.full(b, dims(x), 2**62, "int64"), ranks, positions, "min")
    return b.emit(ops.take(b.emit(firsts), ranks))


def _ranks(b: Builder, x: Expr) -> Expr:
    """For each element, how many distinct values are smaller. No size depends on the data."""
    flat = arrays.reshape(b, x, [-1])
    order = order_of(b, flat, 0)
    ranks = _run_numbers(b, _begins_a_run(b, b.emit(ops.take(flat, order))))
    return arrays.reshape(b, _placed(b, ranks, order), dims(x))


def _begins_a_run(b: Builder, x: Expr) -> Expr:
    before = arrays.narrow(b, arrays.pad(b, x, 0, 1, 0, 0), 0, Window(0, dims(x)[0]))
    is_first = relax.op.equal(arrays.ramp(b, 0, dims(x)[0]), constant(0, "int64"))
    return b.emit(relax.op.logical_or(arithmetic.apply(b, relax.op.not_equal, x, before), is_first))


def _run_numbers(b: Builder, begins: Expr) -> Expr:
    so_far = relax.op.cumsum(arrays.cast(b, begins, "int64"), 0)
    return b.emit(so_far - constant(1, "int64"))


def _placed(b: Builder, values: Expr, order: Expr) -> Expr:
    """Undoes a gather by the permutation `order`."""
    return b.emit(ops.setitem(arrays.full(b, dims(order), 0, "int64"), order, values))
