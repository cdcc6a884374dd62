"""Converters for products by group, in which offsets cut one axis into a part for each group."""

from typing import Any

from tvm import relax

from regraft.frontends import arithmetic, arrays, segments
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import CONVERTERS, Node, converts
from regraft.indexing.integers.slices import Window


@converts("_grouped_mm")
def grouped_matmul(
    b: Builder, node: Node, x: Expr, y: Expr, ends: Expr | None, bias: Any = None, *dtype: Any
) -> Expr:
    """An operand of rank three has a matrix for each group. One of rank two is cut at `ends`."""
    if bias is not None:
        raise ModelError("a bias is not supported")
    match x.ty.ndim, y.ty.ndim:
        case 3, 3:
            return arithmetic.matmul(b, x, y)
        case 2, 3:
            return _by_rows(b, x, y, ends)
        case 3, 2:
            x, y = arrays.permute(b, y, [1, 0]), arrays.permute(b, x, [0, 2, 1])
            return arrays.permute(b, _by_rows(b, x, y, ends), [1, 0])
    return _by_depth(b, x, y, ends)


CONVERTERS["transformers.grouped_mm_fallback"] = grouped_matmul


def _by_rows(b: Builder, x: Expr, weights: Expr, ends: Expr) -> Expr:
    """Rows up to `ends[0]` times `weights[0]`, and so on. Rows after the last end give zeros."""
    (count, depth), (groups, _, width) = dims(x), dims(weights)
    if arrays.is_empty([count, depth, groups, width]):
        return arrays.full(b, [count, width], 0, dtype_of(x))
    edges = segments.edges_of(b, b.conform(ends, [groups]), count)
    ends = arrays.narrow(b, edges, 0, Window(0, groups))
    rows = arrays.unsqueeze(b, arrays.ramp(b, 0, count), [1])
    group = b.emit(relax.op.sum(relax.op.astype(relax.op.less_equal(ends, rows), "int64"), 1))
    last = arrays.cast(b, groups - 1, "int64")
    operands = x, b.conform(weights, [groups, depth, width]), b.emit(relax.op.minimum(group, last))
    product = segments.emit_loops(b, "grouped_matmul", segments.multiply_by_group, *operands)
    is_grouped = arrays.unsqueeze(b, b.emit(relax.op.less_equal(group, last)), [1])
    return relax.op.where(is_grouped, product, constant(0, dtype_of(x)))


def _by_depth(b: Builder, x: Expr, y: Expr, ends: Expr) -> Expr:
    """A product for each part of the inner axis, as in the gradient of the weights."""
    (count, depth), (_, width), [groups] = dims(x), dims(y), dims(ends)
    if arrays.is_empty([count, depth, groups, width]):
        return arrays.full(b, [groups, count, width], 0, dtype_of(x))
    edges = segments.edges_of(b, arrays.pad(b, ends, 0, 1, 0, 0), depth)
    operands = x, b.conform(y, [depth, width]), edges
    return segments.emit_loops(b, "segment_matmul", segments.multiply_segments, *operands)
