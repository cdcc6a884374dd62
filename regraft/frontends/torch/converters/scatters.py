"""Converters for writes that combine what falls on one place: sums, means, products, extremes."""

import math
from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks
from regraft.frontends.arithmetic import scaled
from regraft.frontends.arrays import along, at_least_1d, axis_of
from regraft.frontends.builder import Builder, Expr, Size, dims, dtype_of, equal, same
from regraft.frontends.torch.combining import Key, combine_at, put_at
from regraft.frontends.torch.registry import Node, converts
from regraft.indexing.integers.slices import Window


@converts("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
@converts("scatter_reduce")
def scatter(
    b: Builder,
    node: Node,
    x: Expr,
    dim: int,
    indices: Expr,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Expr:
    if arrays.is_empty(dims(indices)):
        return x
    base, indices = at_least_1d(b, x), at_least_1d(b, indices)
    source = arrays.cast(b, source, dtype_of(x))
    for axis in range(source.ty.ndim):  # The source may be larger than the indices.
        b.require(dims(indices)[axis] <= dims(source)[axis])
        source = arrays.narrow(b, source, axis, Window(0, dims(indices)[axis]))
    source = arrays.broadcast_to(b, source, dims(indices))
    if reduce is None:
        indices = checks.from_start(b, indices, dims(base)[dim])
        written = b.emit(ops.scatter_elements(base, indices, source, dim))
    else:
        key = _key_of_elements(b, base, axis_of(dim, x.ty.ndim), indices)
        written = combine_at(b, base, key, source, reduce, include_self)
    return arrays.reshape(b, written, dims(x))


def _key_of_elements(b: Builder, x: Expr, axis: int, indices: Expr) -> Key:
    """The places of `scatter` as a NumPy key. An expanded vector of indices picks whole rows."""
    shape, expansion = dims(indices), arrays.call_behind(b, indices, "broadcast_to")
    if expansion is not None and all(map(same, arrays.replaced(dims(x), axis, shape[axis]), shape)):
        vector = arrays.replaced([1] * len(shape), axis, shape[axis])
        own = [1] * (len(shape) - expansion.args[0].ty.ndim) + dims(expansion.args[0])
        if all(map(same, own, vector)):
            return _key_of_rows(b, x, axis, arrays.reshape(b, expansion.args[0], [shape[axis]]))
    return tuple(
        checks.from_start(b, indices, dims(x)[axis])
        if at == axis
        else arrays.unsqueeze(b, arrays.ramp(b, 0, size), range(1, len(shape) - at))
        for at, size in enumerate(shape)
    )


def _key_of_rows(b: Builder, x: Expr, dim: int, indices: Expr) -> Key:
    """The places of `index_add` and its kin, which take no negative index."""
    axis = axis_of(dim, x.ty.ndim)
    return along(axis, checks.from_start(b, at_least_1d(b, indices), dims(x)[axis]))


@converts("scatter_add")
def scatter_add(b: Builder, node: Node, *arguments: Any) -> Expr:
    return scatter(b, node, *arguments, "sum")


@converts("index_reduce")
def index_reduce(
    b: Builder,
    node: Node,
    x: Expr,
    dim: int,
    indices: Expr,
    source: Expr,
    reduce: str,
    include_self: bool,
) -> Expr:
    base, source = at_least_1d(b, x), _one_row_each(b, x, dim, indices, source)
    written = combine_at(b, base, _key_of_rows(b, base, dim, indices), source, reduce, include_self)
    return arrays.reshape(b, written, dims(x))


@converts("index_add")
def index_add(
    b: Builder, node: Node, x: Expr, dim: int, indices: Expr, source: Expr, alpha: Any
) -> Expr:
    return index_reduce(b, node, x, dim, indices, scaled(b, source, alpha), "sum", True)


@converts("index_copy")
def index_copy(b: Builder, node: Node, x: Expr, dim: int, indices: Expr, source: Expr) -> Expr:
    base, source = at_least_1d(b, x), _one_row_each(b, x, dim, indices, source)
    return arrays.reshape(b, put_at(b, base, _key_of_rows(b, base, dim, indices), source), dims(x))


def _one_row_each(b: Builder, x: Expr, dim: int, indices: Expr, source: Expr) -> Expr:
    """`source`, checked to have a slice of `x` for each index. It does not broadcast."""
    (count,) = dims(indices) or [1]
    shape = arrays.replaced(dims(x) or [1], axis_of(dim, x.ty.ndim), count)
    return b.conform(at_least_1d(b, source), shape)


@converts("max_unpool2d", "max_unpool3d")
def max_unpool(b: Builder, node: Node, x: Expr, indices: Expr, size: list[Size], *_: Any) -> Expr:
    outer, area = dims(x)[: -len(size)], b.simplify(math.prod(size))
    indices = b.conform(indices, dims(x))
    x, indices = (arrays.reshape(b, each, [*outer, -1]) for each in (x, indices))
    zeros = arrays.full(b, [*outer, area], 0, dtype_of(x))
    return arrays.reshape(b, scatter(b, node, zeros, -1, indices, x), [*outer, *size])


@converts("repeat_interleave.Tensor")
def repeat_interleave(b: Builder, node: Node, repeats: Expr, length: Size | None) -> Expr:
    repeats = arrays.cast(b, repeats, "int64")
    checks.require_not_negative(b, repeats, "repeats")
    total = arrays.read_total(b, repeats, "length")
    length = total if length is None else length
    b.require(equal(total, length), always=True)
    # The number of a position's run is that of the runs which end at or before it.
    ends = b.emit(relax.op.cumsum(repeats, 0))
    marks = put_at(b, arrays.full(b, [length + 1], 0, "int64"), (ends,), 1, "add")
    return arrays.narrow(b, b.emit(relax.op.cumsum(marks, 0)), 0, Window(0, length))
