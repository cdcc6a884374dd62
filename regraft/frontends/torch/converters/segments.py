"""Converters for operators whose offsets cut an axis into segments: bags, reductions, products."""

from functools import partial
from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of
from regraft.frontends.errors import ModelError
from regraft.frontends.loops import segments
from regraft.frontends.torch.combining import REDUCTIONS
from regraft.frontends.torch.registry import CONVERTERS, Node, converts
from regraft.indexing.integers.slices import Window


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    b: Builder,
    node: Node,
    table: Expr,
    indices: Expr,
    offsets: Expr,
    scale_grad: bool,
    mode: int,
    sparse: bool,
    weights: Expr | None,
    has_last_offset: bool,
    padding: int,
) -> list[Expr]:
    bags = b.simplify(dims(offsets)[0] - int(has_last_offset))
    if arrays.is_empty([bags, *dims(indices), dims(table)[1]]):
        return [arrays.full(b, [bags, dims(table)[1]], 0, dtype_of(table))]
    b.require(bags >= 0)
    if has_last_offset and (mode != 0 or padding >= 0 or dtype_of(table) == "float64"):
        _require_last_offset(b, offsets, dims(indices)[0])
    edges = segments.edges_of(b, offsets, dims(indices)[0], starts_at_zero=True)
    scales = [] if weights is None else [b.conform(weights, dims(indices))]
    pool = partial(
        segments.pool_bags,
        mode=("sum", "mean", "max")[mode],
        padding=padding,
        has_last_offset=has_last_offset,
    )
    return [b.emit_loops("embedding_bag", pool, table, indices, edges, *scales)]


def _require_last_offset(b: Builder, offsets: Expr, count: Size) -> None:
    """Raises unless the last offset is `count`. Eager's kernels disagree on an earlier one."""
    last = arrays.cast(b, b.emit(ops.getitem(offsets, -1)), "int64")
    is_early = relax.op.less(last, arrays.cast(b, count, "int64"))
    checks.require_none(b, is_early, "last_offsets_before_the_end_of_the_indices")


@converts("segment_reduce")
def segment_reduce(
    b: Builder,
    node: Node,
    x: Expr,
    reduce: str,
    lengths: Expr | None,
    indices: Expr | None,
    offsets: Expr | None,
    dim: int,
    unsafe: bool,
    initial: float | None,
) -> Expr:
    axis = arrays.axis_of(dim, x.ty.ndim)
    length = dims(x)[axis]
    if offsets is None:
        lengths = arrays.cast(b, lengths, "int64")
        offsets = arrays.pad(b, b.emit(relax.op.cumsum(lengths, axis)), axis, 1, 0, 0)
        if not unsafe:
            totals = arithmetic.reduce(b, relax.op.sum, lengths, [-1], False)
            differs = relax.op.not_equal(totals, arrays.cast(b, length, "int64"))
            checks.require_none(b, differs, "sums_of_lengths_that_differ_from_the_axis")
    offsets = b.conform(offsets, [*dims(x)[:axis], dims(offsets)[-1]])
    b.require(dims(offsets)[-1] > 0)
    describe = partial(
        segments.reduce_segments, how=REDUCTIONS[reduce], initial=initial, is_mean=reduce == "mean"
    )
    return b.emit_loops("segment_reduce", describe, x, segments.edges_of(b, offsets, length))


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
    product = b.emit_loops("grouped_matmul", segments.multiply_by_group, *operands)
    is_grouped = arrays.unsqueeze(b, b.emit(relax.op.less_equal(group, last)), [1])
    return relax.op.where(is_grouped, product, constant(0, dtype_of(x)))


def _by_depth(b: Builder, x: Expr, y: Expr, ends: Expr) -> Expr:
    """A product for each part of the inner axis, as in the gradient of the weights."""
    (count, depth), (_, width), [groups] = dims(x), dims(y), dims(ends)
    if arrays.is_empty([count, depth, groups, width]):
        return arrays.full(b, [groups, count, width], 0, dtype_of(x))
    edges = segments.edges_of(b, arrays.pad(b, ends, 0, 1, 0, 0), depth)
    operands = x, b.conform(y, [depth, width]), edges
    return b.emit_loops("segment_matmul", segments.multiply_segments, *operands)
