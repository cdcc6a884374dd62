"""Converters that pick the element of one rank: the k-th smallest, and the median."""

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, sorting
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float
from regraft.frontends.torch.registry import Node, converts
from regraft.indexing.integers.slices import Window


@converts("kthvalue")
def kth_value(b: Builder, node: Node, x: Expr, k: Size, dim: int, keepdim: bool) -> list[Expr]:
    row, axis = arrays.at_least_1d(b, x), arrays.axis_of(dim, x.ty.ndim)
    b.require(k >= 1)
    b.require(k <= dims(row)[axis])
    position = arrays.narrow(b, sorting.order_of(b, row, axis), axis, Window(k - 1, 1))
    return _picked(b, row, axis, position, keepdim and bool(x.ty.ndim))


@converts("median.dim", "nanmedian.dim")
def median_along(b: Builder, node: Node, x: Expr, dim: int, keepdim: bool) -> list[Expr]:
    row, axis = arrays.at_least_1d(b, x), arrays.axis_of(dim, x.ty.ndim)
    b.require(dims(row)[axis] > 0)
    return _picked(b, row, axis, _middle(b, node, row, axis), keepdim and bool(x.ty.ndim))


@converts("median.default", "nanmedian.default")
def median(b: Builder, node: Node, x: Expr) -> Expr:
    """The median of all elements. That of no floats is NaN, and that of no integers raises."""
    row = arrays.reshape(b, x, [-1])
    if is_float(dtype_of(x)) and not b.proves(dims(row)[0] > 0):
        row = arrays.pad(b, row, 0, 0, b.most(1 - dims(row)[0], 0), float("nan"))
    b.require(dims(row)[0] > 0)
    return _picked(b, row, 0, _middle(b, node, row, 0), keepdim=False)[0]


def _middle(b: Builder, node: Node, x: Expr, axis: int) -> Expr:
    """Where the lower median is. `median` gives the first NaN, and `nanmedian` skips them."""
    order, length = sorting.order_of(b, x, axis), dims(x)[axis]
    if not is_float(dtype_of(x)):
        return arrays.narrow(b, order, axis, Window((length - 1) // 2, 1))
    is_number = arithmetic.apply(b, relax.op.equal, x, x)
    numbers = arithmetic.reduce(b, relax.op.sum, arrays.cast(b, is_number, "int64"), [axis], True)
    count, zero, one = arrays.cast(b, length, "int64"), constant(0, "int64"), constant(1, "int64")
    if "nanmedian" in str(node.target):
        rank = relax.op.right_shift(relax.op.where(numbers > zero, numbers, count) - one, one)
    else:
        rank = relax.op.where(numbers < count, numbers, relax.op.right_shift(count - one, one))
    return b.emit(ops.gather_elements(order, b.emit(rank), axis))


def _picked(b: Builder, x: Expr, axis: int, position: Expr, keepdim: bool) -> list[Expr]:
    results = [b.emit(ops.gather_elements(x, position, axis)), position]
    shape = [*dims(x)[:axis], *dims(x)[axis + 1 :]]
    return results if keepdim else [arrays.reshape(b, each, shape) for each in results]
