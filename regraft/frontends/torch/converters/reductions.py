"""Converters that reduce, scan, sort or count."""

import functools
import math
from typing import Any

from tvm import relax

from regraft import ops
from regraft.frontends import arithmetic, arrays, checks, searching, sorting
from regraft.frontends.arithmetic import Operator, widened
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float
from regraft.frontends.errors import ModelError
from regraft.frontends.loops import scans
from regraft.frontends.torch.registry import (
    Node,
    common_dtype,
    converts,
    dtype_named,
    name_of,
    result_dtype,
)

_REDUCTIONS: dict[str, Operator] = {
    **dict.fromkeys(["amax", "any", "max.default"], relax.op.max),
    **dict.fromkeys(["amin", "all", "min.default"], relax.op.min),
    **dict.fromkeys(["mean.default", "mean.dim"], relax.op.mean),
    **dict.fromkeys(["prod.default", "prod.dim_int"], relax.op.prod),
    **dict.fromkeys(["sum.default", "sum.dim_IntList"], relax.op.sum),
}


def _reducing(
    name: str, b: Builder, node: Node, x: Expr, dim: Any = None, keepdim: bool = False, *dtype: Any
) -> Expr:
    axes = [dim] if isinstance(dim, int) else dim if isinstance(dim, list) else None
    x = arrays.cast(b, x, "bool" if name in ("any", "all") else result_dtype(node))
    if axes == [] and name in ("any", "all"):  # For the others, an empty list means every axis.
        return x
    if _has_no_identity(node) and x.ty.ndim:
        for axis in axes or range(x.ty.ndim):
            b.require(dims(x)[axis] > 0)
    return arithmetic.reduce(b, _REDUCTIONS[name], x, axes, keepdim)


def _has_no_identity(node: Node) -> bool:
    """Whether eager raises for an empty axis. `logsumexp` does not, though it takes a maximum."""
    extremes = ("aten.amax", "aten.amin", "aten.max", "aten.min")
    origin = name_of(node.meta.get("original_aten") or node.target)
    return name_of(node.target).startswith(extremes) and origin.startswith(
        (*extremes, "aten.linalg")
    )


for _name in _REDUCTIONS:
    converts(_name)(functools.partial(_reducing, _name))


@converts("argmax", "argmin")
def position_of_extreme(b: Builder, node: Node, x: Expr, dim: int | None, keepdim: bool) -> Expr:
    operator = relax.op.max if "max" in str(node.target) else relax.op.min
    if dim is not None and x.ty.ndim:
        return arithmetic.position_of(b, operator, x, dim, keepdim)
    flat = arithmetic.position_of(b, operator, arrays.reshape(b, x, [-1]), 0, False)
    return arrays.reshape(b, flat, [1] * x.ty.ndim * keepdim)


@converts("max.dim", "min.dim")
def extreme(b: Builder, node: Node, x: Expr, dim: int, keepdim: bool) -> list[Expr]:
    operator = relax.op.max if "max" in str(node.target) else relax.op.min
    values = arithmetic.reduce(b, operator, x, [dim], keepdim)
    return [values, position_of_extreme(b, node, x, dim, keepdim)]


@converts("var.correction")
def variance(b: Builder, node: Node, x: Expr, dim: Any, correction: Any, keepdim: bool) -> Expr:
    x = widened(b, x)
    deviations = relax.op.subtract(x, arithmetic.reduce(b, relax.op.mean, x, dim, True))
    total = arithmetic.reduce(b, relax.op.sum, b.emit(relax.op.square(deviations)), dim, keepdim)
    count = math.prod([dims(x)[axis] for axis in dim] if dim and x.ty.ndim else dims(x))
    lost = constant(1 if correction is None else correction, dtype_of(x))
    freedom = relax.op.subtract(arrays.cast(b, count, dtype_of(x)), lost)
    return relax.op.divide(total, relax.op.maximum(freedom, constant(0, dtype_of(x))))


@converts("_cdist_forward")
def distances(b: Builder, node: Node, x: Expr, y: Expr, p: float, compute_mode: Any) -> Expr:
    """The `p`-norm of the difference between each row of `x` and each row of `y`."""
    y = b.conform(y, [*dims(y)[:-1], dims(x)[-1]])
    x, y = (arrays.unsqueeze(b, widened(b, each), [axis]) for each, axis in ((x, -2), (y, -3)))
    gaps = b.emit(relax.op.abs(arithmetic.apply(b, relax.op.subtract, x, y)))
    zero, one, exponent = (constant(n, dtype_of(gaps)) for n in (0, 1, p))
    if p == math.inf:  # Eager starts from zero, and passes over a NaN.
        numbers = b.emit(relax.op.where(relax.op.isnan(gaps), zero, gaps))
        return relax.op.maximum(relax.op.max(numbers, -1), zero)
    if p == 0:
        return relax.op.sum(relax.op.minimum(relax.op.ceil(gaps), one), -1)
    total = b.emit(relax.op.sum(arithmetic.power(b, gaps, exponent), -1))
    if p == 2:
        return relax.op.sqrt(total)
    return arithmetic.power(b, total, constant(1 / p, dtype_of(total)))


@converts("cumsum", "cumprod")
def scan(b: Builder, node: Node, x: Expr, dim: int, dtype: Any) -> Expr:
    operator = relax.op.cumsum if "sum" in str(node.target) else relax.op.cumprod
    x = arrays.cast(b, x, result_dtype(node))
    return arithmetic.scan(b, operator, x, arrays.axis_of(dim, x.ty.ndim)) if x.ty.ndim else x


@converts("cummax", "cummin")
def running_extreme(b: Builder, node: Node, x: Expr, dim: int) -> list[Expr]:
    if not x.ty.ndim or arrays.is_empty(dims(x)):
        return [x, arrays.full(b, dims(x), 0, "int64")]
    how = "max" if "max" in str(node.target) else "min"
    options: dict[str, Any] = {"how": how, "axis": arrays.axis_of(dim, x.ty.ndim)}
    parts = scans.running_extreme, scans.running_position
    return [b.emit_loops(f"cum{how}", functools.partial(each, **options), x) for each in parts]


@converts("logcumsumexp", "_logcumsumexp")
def log_sum_exp_so_far(b: Builder, node: Node, x: Expr, dim: int) -> Expr:
    if not x.ty.ndim or arrays.is_empty(dims(x)):
        return x
    describe = functools.partial(scans.running_log_sum_exp, axis=arrays.axis_of(dim, x.ty.ndim))
    return b.emit_loops("logcumsumexp", describe, x)


@converts("topk")
def top_k(b: Builder, node: Node, x: Expr, k: Size, dim: int, largest: bool, _: bool) -> list[Expr]:
    if not x.ty.ndim:
        return [x, constant(0, "int64")]
    return sorting.top_k(b, x, arrays.axis_of(dim, x.ty.ndim), k, largest)


@converts("sort.default", "sort.stable")
def sort(b: Builder, node: Node, x: Expr, *options: Any) -> list[Expr]:
    if not x.ty.ndim:
        return [x, constant(0, "int64")]
    dim, descending = options[-2:]
    axis = arrays.axis_of(dim, x.ty.ndim)
    order = sorting.order_of(b, x, axis, descending)
    return [ops.gather_elements(x, order, axis), order]


@converts("_unique2")
def unique(b: Builder, node: Node, x: Expr, *options: bool) -> list[Expr]:
    return _distinct(b, node, x, None, consecutive=False)


@converts("unique_dim")
def unique_slices(b: Builder, node: Node, x: Expr, dim: int, *options: bool) -> list[Expr]:
    return _distinct(b, node, x, dim, consecutive=False)


@converts("unique_consecutive")
def unique_runs(b: Builder, node: Node, x: Expr, *options: Any) -> list[Expr]:
    return _distinct(b, node, x, options[-1], consecutive=True)


def _distinct(b: Builder, node: Node, x: Expr, dim: int | None, consecutive: bool) -> list[Expr]:
    """The distinct elements or slices, which of them each one is, and their counts."""
    axis = arrays.axis_of(dim or 0, x.ty.ndim)
    items = arrays.reshape(b, x, [-1]) if dim is None else x
    keys = sorting.keys_of_slices(b, items, axis)
    firsts, groups, counts = (sorting.runs_in if consecutive else sorting.distinct_in)(b, keys)
    inverse = arrays.reshape(b, groups, dims(x)) if dim is None else groups
    results = ops.take(items, firsts, axis), inverse, counts
    # A result that was not asked for is empty.
    return [
        arrays.full(b, [0], 0, dtype_named(traced.dtype)) if _is_omitted(traced) else result
        for result, traced in zip(results, node.meta["val"], strict=True)
    ]


def _is_omitted(traced: Any) -> bool:
    return traced.ndim == 1 and arrays.is_empty(traced.shape)


@converts("searchsorted.Tensor")
def search_sorted(
    b: Builder, node: Node, edges: Expr, x: Expr, _: bool, right: bool, side: Any, sorter: Any
) -> Expr:
    """A binary search with eager's own steps, on which its answer depends if there is a NaN."""
    dtype = common_dtype(*node.args[:2])
    dtype = "uint8" if dtype == "bool" else dtype
    edges, x = (widened(b, arrays.cast(b, each, dtype)) for each in (edges, x))
    *outer, length = dims(edges)
    if sorter is not None:
        order = checks.from_start(b, b.conform(sorter, dims(edges)), length)
        edges = b.emit(ops.gather_elements(edges, order, -1))
    keys = b.conform(x, [*outer, dims(x)[-1]]) if outer else arrays.reshape(b, x, [-1])
    is_after = relax.op.greater if right or side == "right" else relax.op.greater_equal
    return arrays.reshape(b, searching.bisect(b, edges, keys, is_after), dims(x))


@converts("bucketize.Tensor")
def bucketize(b: Builder, node: Node, x: Expr, edges: Expr, narrow: bool, right: bool) -> Expr:
    return search_sorted(b, node, edges, x, narrow, right, None, None)


@converts("bincount")
def bincount(b: Builder, node: Node, x: Expr, weights: Expr | None, at_least: Size) -> Expr:
    needed = arrays.read_bound(b, x, "bins")
    dtype = "int64" if weights is None else result_dtype(node)
    bins = arrays.full(b, [b.named(b.most(needed, at_least))], 0, dtype)
    x = checks.from_start(b, x, dims(bins)[0])
    return ops.setitem(bins, x, 1 if weights is None else arrays.cast(b, weights, dtype), "add")


@converts("histc")
def histogram(b: Builder, node: Node, x: Expr, bins: int, low: float, high: float) -> Expr:
    if low == high:
        raise ModelError("a range that is taken from the data is not supported")
    x = arrays.reshape(
        b, arrays.cast(b, x, dtype_of(x) if is_float(dtype_of(x)) else "float64"), [-1]
    )
    first, last, count, width = (constant(n, dtype_of(x)) for n in (low, high, bins, high - low))
    inside = relax.op.logical_and(relax.op.greater_equal(x, first), relax.op.less_equal(x, last))
    offset = relax.op.subtract(relax.op.where(inside, x, first), first)
    slot = relax.op.astype(relax.op.divide(relax.op.multiply(offset, count), width), "int64")
    slot = b.emit(relax.op.minimum(slot, constant(bins - 1, "int64")))
    ones = b.emit(relax.op.astype(inside, "int64"))
    return ops.setitem(arrays.full(b, [bins], 0, "int64"), slot, ones, "add")
