"""Converters for arithmetic whose operands' sizes may agree only when the model runs."""

import math

import numpy as np
from tvm import relax

from regraft.frontends import arithmetic, arrays, checks, sorting
from regraft.frontends.arithmetic import Operator, apply
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of, is_float
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import sizes
from regraft.frontends.onnx.values import Node, converts
from regraft.indexing.integers.slices import Window

_BINARY: dict[str, Operator] = {
    "Add": relax.op.add,
    "And": relax.op.logical_and,
    "BitwiseAnd": relax.op.bitwise_and,
    "BitwiseOr": relax.op.bitwise_or,
    "BitwiseXor": relax.op.bitwise_xor,
    "Div": relax.op.divide,
    "Equal": relax.op.equal,
    "Greater": relax.op.greater,
    "GreaterOrEqual": relax.op.greater_equal,
    "Less": relax.op.less,
    "LessOrEqual": relax.op.less_equal,
    "Max": arithmetic.maximum,
    "Min": arithmetic.minimum,
    "Mul": relax.op.multiply,
    "Or": relax.op.logical_or,
    "Sub": relax.op.subtract,
    "Sum": relax.op.add,
    "Xor": relax.op.logical_xor,
}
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


@converts(*_BINARY)
def binary(b: Builder, node: Node) -> Expr:
    if "axis" in node.attrs:
        raise ModelError("broadcasting along an axis, from before opset 7, is not supported")
    result, *others = node.tensors()
    if node.op == "Equal" and dtype_of(result) == "bool":  # TVM compares bools as floats.
        return relax.op.logical_not(apply(b, relax.op.logical_xor, result, *others))
    if node.op == "Div":
        _check_divisor(b, node)
    for other in others:
        result = apply(b, _BINARY[node.op], result, other)
    return result


@converts("Mod")
def mod(b: Builder, node: Node) -> Expr:
    _check_divisor(b, node)
    return apply(
        b, relax.op.mod if node.attrs.get("fmod") else arithmetic.remainder, *node.tensors()
    )


def _check_divisor(b: Builder, node: Node) -> None:
    x, y = node.value(0), node.value(1)
    if is_float(y.dtype) or (y.constant is not None and y.constant.all()):
        return
    is_made_of_sizes = y.constant is None and y.elements is not None
    for divisor in sizes(node, 1) if is_made_of_sizes else [node.tensor(1)]:
        checks.require_divisor(b, divisor, arrays.broadcast_shape(b, x.shape, y.shape))


@converts("BitShift")
def shift(b: Builder, node: Node) -> Expr:
    operator = relax.op.left_shift if node.attrs["direction"] == "LEFT" else relax.op.right_shift
    return arithmetic.shift(operator, *arrays.agree(b, node.tensors()))


@converts("Expm1", "Log1p")
def near_zero(b: Builder, node: Node) -> Expr:
    function = arithmetic.expm1 if node.op == "Expm1" else arithmetic.log1p
    return arrays.cast(b, function(b, node.tensor(0)), node.value(0).dtype)


@converts("IsInf")
def is_infinite(b: Builder, node: Node) -> Expr:
    x = arrays.cast(b, node.tensor(0), arithmetic.accumulator(node.value(0).dtype))
    # Nothing equals a NaN.
    high = np.inf if node.attrs.get("detect_positive", 1) else np.nan
    low = -np.inf if node.attrs.get("detect_negative", 1) else np.nan
    return relax.op.logical_or(*(relax.op.equal(x, constant(n, dtype_of(x))) for n in (low, high)))


@converts("Pow")
def power(b: Builder, node: Node) -> Expr:
    return arithmetic.power(b, *node.tensors())


@converts("Where")
def where(b: Builder, node: Node) -> Expr:
    return apply(b, relax.op.where, *node.tensors())


@converts("Sign")
def sign(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    return relax.op.where(apply(b, relax.op.equal, x, x), arithmetic.sign(x), x)


@converts("ThresholdedRelu")
def threshold(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    least, zero = (constant(n, dtype_of(x)) for n in (node.attrs.get("alpha", 1), 0))
    return relax.op.where(x > least, x, zero)


@converts("Clip")
def clip(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    for position, name, limit in (1, "min", arithmetic.maximum), (2, "max", arithmetic.minimum):
        if node.has(position):
            x = b.emit(limit(x, arrays.reshape(b, node.tensor(position), [])))
        elif name in node.attrs:
            x = b.emit(limit(x, constant(node.attrs[name], dtype_of(x))))
    return x


@converts("MatMul")
def matmul(b: Builder, node: Node) -> Expr:
    return arithmetic.matmul(b, *node.tensors())


@converts("Gemm")
def gemm(b: Builder, node: Node) -> Expr:
    def operand(position: int, flag: str) -> Expr:
        x = node.tensor(position)
        return arrays.permute(b, x, [*range(x.ty.ndim - 2), -1, -2]) if node.attrs.get(flag) else x

    def scaled(x: Expr, name: str) -> Expr:
        factor = node.attrs.get(name, 1)
        return x if factor == 1 else b.emit(relax.op.multiply(x, constant(factor, dtype_of(x))))

    product = scaled(arithmetic.matmul(b, operand(0, "transA"), operand(1, "transB")), "alpha")
    if not node.has(2) or node.attrs.get("beta") == 0:
        return product
    return apply(b, relax.op.add, product, scaled(node.tensor(2), "beta"))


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
    x = arrays.cast(b, node.tensor(0), arithmetic.accumulator(node.value(0).dtype))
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


@converts("ArgMax", "ArgMin")
def position_of_extreme(b: Builder, node: Node) -> Expr:
    x, axis, keepdims = node.tensor(0), node.axis(0), bool(node.attrs.get("keepdims", 1))
    extreme = relax.op.max if node.op == "ArgMax" else relax.op.min
    position = _position_of(b, extreme, x, axis, bool(node.attrs.get("select_last_index")))
    return position if keepdims else arrays.squeeze(b, position, [axis])


def _position_of(b: Builder, extreme: Operator, x: Expr, axis: int, is_last: bool = False) -> Expr:
    """ONNX Runtime starts at the first element, and moves on only to one that compares better."""
    if is_float(dtype_of(x)):
        x = arrays.cast(b, x, arithmetic.accumulator(dtype_of(x)))
        worst = constant(-np.inf if extreme is relax.op.max else np.inf, dtype_of(x))
        numbers = b.emit(relax.op.where(relax.op.isnan(x), worst, x))
        is_best = b.emit(relax.op.equal(x, arithmetic.reduce(b, extreme, numbers, [axis], True)))
        position = _position_of(b, relax.op.max, is_best, axis, is_last)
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


@converts("OneHot")
def one_hot(b: Builder, node: Node) -> Expr:
    (depth,) = sizes(node, 1)
    indices = arrays.cast(b, node.tensor(0), "int64")
    axis = arrays.axis_of(node.attrs.get("axis", -1), indices.ty.ndim + 1)
    indices = arrays.unsqueeze(b, indices, [axis])
    shape = arrays.replaced([1] * len(dims(indices)), axis, depth)
    from_start, from_end = (
        relax.op.equal(indices, arrays.reshape(b, arrays.ramp(b, first, depth), shape))
        for first in (0, -depth)
    )
    values = node.value(2)
    if values.constant is not None:
        off, on = (constant(value, values.dtype) for value in values.constant)
    else:
        off, on = arrays.split(b, node.tensor(2), 0, [1, 1])
    return relax.op.where(relax.op.logical_or(from_start, from_end), on, off)
