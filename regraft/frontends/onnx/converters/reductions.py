"""Converters for reductions, scans and the positions of extremes."""

import functools
import math

import numpy as np
from tvm import relax

from regraft.frontends import arithmetic, arrays, sorting
from regraft.frontends.arithmetic import Operator, apply, widened
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of, is_float
from regraft.frontends.loops.scans import running_log_sum_exp
from regraft.frontends.onnx.folding import sizes
from regraft.frontends.onnx.values import Node, converts
from regraft.indexing.integers.slices import Window

_REDUCTIONS: dict[str, Operator] = {
    "ReduceMax": relax.op.max,
    "ReduceMean": relax.op.mean,
    "ReduceMin": relax.op.min,
    "ReduceProd": relax.op.prod,
    "ReduceSum": relax.op.sum,
}
# What each of these does before and after a sum.
_SUMS: dict[str, tuple[Operator, Operator]] = {
    "ReduceL1": (relax.op.abs, lambda total: total),
    "ReduceL2": (relax.op.square, relax.op.sqrt),
    "ReduceLogSum": (lambda x: x, relax.op.log),
    "ReduceSumSquare": (relax.op.square, lambda total: total),
}


@converts(*_REDUCTIONS)
def reduce(b: Builder, node: Node) -> Expr:
    return _reduced(b, node, _REDUCTIONS[node.op], node.tensor(0))


@converts(*_SUMS)
def sum_of(b: Builder, node: Node) -> Expr:
    (before, after), dtype = _SUMS[node.op], node.value(0).dtype
    x = arrays.cast(b, node.tensor(0), arithmetic.accumulator(dtype))
    total = _reduced(b, node, relax.op.sum, b.emit(before(x)))
    if after in (relax.op.sqrt, relax.op.log):
        total = _as_float(b, total)
    return arrays.cast(b, b.emit(after(total)), dtype)


@converts("ReduceLogSumExp")
def log_sum_exp(b: Builder, node: Node) -> Expr:
    """Subtracts the maximum only if it is finite. TVM's gives NaN for a row of -inf."""
    x, axes = _as_float(b, node.tensor(0)), node.axes(1)
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return node.tensor(0)
    largest = arithmetic.reduce(b, relax.op.max, x, axes, True)
    shift = b.emit(relax.op.where(relax.op.isinf(largest), constant(0, dtype_of(x)), largest))
    total = _reduced(b, node, relax.op.sum, b.emit(relax.op.exp(x - shift)))
    result = b.emit(relax.op.log(total) + arrays.reshape(b, shift, dims(total)))
    return arrays.cast(b, result, node.value(0).dtype)


def _as_float(b: Builder, x: Expr) -> Expr:
    dtype = dtype_of(x)
    return arrays.cast(b, x, arithmetic.accumulator(dtype) if is_float(dtype) else "float64")


@converts("LpNormalization")
def normalize(b: Builder, node: Node) -> Expr:
    """Divides by the norm along an axis. A vector of zeros stays as it is."""
    before, after = _SUMS[f"ReduceL{node.attrs.get('p', 2)}"]
    x = widened(b, node.tensor(0))
    norm = b.emit(
        after(arithmetic.reduce(b, relax.op.sum, b.emit(before(x)), [node.axis(-1)], True))
    )
    zero = constant(0, dtype_of(x))
    unit = b.emit(relax.op.where(relax.op.equal(norm, zero), zero, x / norm))
    return arrays.cast(b, unit, node.value(0).dtype)


def _reduced(b: Builder, node: Node, operator: Operator, x: Expr) -> Expr:
    axes = node.axes(1)
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return x
    return arithmetic.reduce(b, operator, x, axes, bool(node.attrs.get("keepdims", 1)))


@converts("CumProd", "CumSum")
def scan(b: Builder, node: Node) -> Expr:
    def in_order(x: Expr) -> Expr:
        return b.emit(relax.op.flip(x, axis)) if node.attrs.get("reverse") else x

    shape = node.value(0).shape
    (axis,) = (arrays.axis_of(axis, len(shape)) for axis in node.axes(1) or [])
    operator, neutral = (relax.op.cumsum, 0) if node.op == "CumSum" else (relax.op.cumprod, 1)
    x = in_order(node.tensor(0))
    if node.attrs.get("exclusive"):
        x = arrays.narrow(b, arrays.pad(b, x, axis, 1, 0, neutral), axis, Window(0, shape[axis]))
    return in_order(arithmetic.scan(b, operator, x, axis))


@converts("LogCumSumExp")
def log_sum_exp_so_far(b: Builder, node: Node) -> Expr:
    x, describe = node.tensor(0), functools.partial(running_log_sum_exp, axis=node.axis(0))
    return x if arrays.is_empty(node.value(0).shape) else b.emit_loops("logcumsumexp", describe, x)


@converts("ArgMax", "ArgMin")
def position_of_extreme(b: Builder, node: Node) -> Expr:
    x, axis, keepdims = node.tensor(0), node.axis(0), bool(node.attrs.get("keepdims", 1))
    extreme = relax.op.max if node.op == "ArgMax" else relax.op.min
    position = _position_of(b, extreme, x, axis, bool(node.attrs.get("select_last_index")))
    return position if keepdims else arrays.squeeze(b, position, [axis])


def _position_of(b: Builder, extreme: Operator, x: Expr, axis: int, is_last: bool = False) -> Expr:
    """The position of an extreme. As in ONNX Runtime, a NaN wins only if it comes first."""
    if is_float(dtype_of(x)):
        x = widened(b, x)
        worst = constant(-np.inf if extreme is relax.op.max else np.inf, dtype_of(x))
        numbers = b.emit(relax.op.where(relax.op.isnan(x), worst, x))
        if is_last:  # A NaN must not tie with an infinity.
            is_best = relax.op.equal(x, arithmetic.reduce(b, extreme, numbers, [axis], True))
            position = _position_of(b, relax.op.max, b.emit(is_best), axis, is_last)
        else:
            position = arithmetic.position_of(b, extreme, numbers, axis, True)
        return b.emit(relax.op.where(_starts_with_nan(b, x, axis), constant(0, "int64"), position))
    if not is_last:
        return arithmetic.position_of(b, extreme, x, axis, True)
    from_end = arithmetic.position_of(b, extreme, b.emit(relax.op.flip(x, axis)), axis, True)
    return b.emit(arrays.cast(b, dims(x)[axis] - 1, "int64") - from_end)


def _starts_with_nan(b: Builder, x: Expr, axis: int) -> Expr:
    first = arrays.narrow(b, x, axis, Window(0, 1))
    return apply(b, relax.op.not_equal, first, first)


@converts("Hardmax")
def hardmax(b: Builder, node: Node) -> Expr:
    """One at the first maximum. As in ONNX Runtime, a row that starts with a NaN has none."""
    x, shape = node.tensor(0), node.value(0).shape
    axis = node.axis(-1 if node.opset >= 13 else 1)
    if arrays.is_empty(shape):
        return x
    if node.opset < 13:
        x, axis = arrays.reshape(b, x, [math.prod(shape[:axis]), math.prod(shape[axis:])]), 1
    positions = arrays.ramp(b, 0, dims(x)[axis])
    positions = arrays.unsqueeze(b, positions, range(1, x.ty.ndim - axis))
    is_first = relax.op.equal(positions, _position_of(b, relax.op.max, x, axis))
    is_hot = relax.op.logical_and(is_first, relax.op.logical_not(_starts_with_nan(b, x, axis)))
    return arrays.reshape(b, arrays.cast(b, b.emit(is_hot), dtype_of(x)), shape)


@converts("TopK")
def top_k(b: Builder, node: Node) -> list[Expr]:
    (k,) = sizes(node, 1) if node.has(1) else [node.attrs["k"]]
    largest = bool(node.attrs.get("largest", 1))
    return sorting.top_k(b, node.tensor(0), node.axis(-1), k, largest)
