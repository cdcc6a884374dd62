"""Converters for arithmetic whose operands' sizes may agree only when the model runs."""

import numpy as np
from tvm import relax

from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import Operator, apply, widened
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of, is_float
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import sizes
from regraft.frontends.onnx.values import Node, converts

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


@converts(*_BINARY)
def binary(b: Builder, node: Node) -> Expr:
    if "axis" in node.attrs:
        raise ModelError("broadcasting along an axis, from before opset 7, is not supported")
    result, *others = node.tensors()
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
    x = widened(b, node.tensor(0))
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
    return relax.op.where(apply(b, relax.op.equal, x, x), relax.op.sign(x), x)


@converts("ThresholdedRelu")
def threshold(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    least, zero = (constant(n, dtype_of(x)) for n in (node.attrs.get("alpha", 1), 0))
    return relax.op.where(x > least, x, zero)


@converts("Clip")
def clip(b: Builder, node: Node) -> Expr:
    def bound(position: int, name: str) -> Expr | None:
        if node.has(position):
            return node.scalar(position)
        return constant(node.attrs[name], node.value(0).dtype) if name in node.attrs else None

    return arithmetic.clip(b, node.tensor(0), bound(1, "min"), bound(2, "max"))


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
