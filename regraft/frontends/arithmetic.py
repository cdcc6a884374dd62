"""Arithmetic that both importers need, where the Relax operator alone means something else."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from tvm import relax, tirx

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, PrimExpr, constant, dims, dtype_of, is_float
from regraft.frontends.loops.powers import power_by_squaring

Operator = Callable[..., Expr]


def apply(b: Builder, operator: Operator, *operands: Expr) -> Expr:
    """An elementwise operator on tensors that broadcast together."""
    return b.emit(operator(*arrays.agree(b, operands)))


def maximum(x: Expr, y: Expr) -> Expr:
    return (relax.op.logical_or if dtype_of(x) == "bool" else relax.op.maximum)(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    return (relax.op.logical_and if dtype_of(x) == "bool" else relax.op.minimum)(x, y)


def scaled(b: Builder, x: Expr, factor: Any) -> Expr:
    """`x` times a number, a size or a tensor, which is first cast to the type of `x`."""
    if isinstance(factor, int | float) and factor == 1:
        return x
    multiply = relax.op.logical_and if dtype_of(x) == "bool" else relax.op.multiply
    return apply(b, multiply, x, arrays.cast(b, factor, dtype_of(x)))


def clip(b: Builder, x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    """`x` within its bounds. Relax's `clip` takes two numbers, so others are applied in turn."""
    numbers = [_as_literal(bound) for bound in (low, high)]
    if all(each is not None for each in numbers):
        return b.emit(relax.op.clip(x, *numbers))
    for bound, limit in (low, maximum), (high, minimum):
        x = x if bound is None else apply(b, limit, x, bound)
    return x


def _as_literal(x: Expr | None) -> PrimExpr | None:
    number = arrays.number_in(x)
    if number is None or math.isnan(number) or dtype_of(x) in ("bool", "uint64"):
        return None
    return tirx.const(number, "float64" if is_float(dtype_of(x)) else "int64")


def saturated(b: Builder, x: Expr, dtype: str) -> Expr:
    """`x` as float32, clamped to the finite range of the 8-bit float `dtype`."""
    x, largest = arrays.cast(b, x, "float32"), float(ml_dtypes.finfo(dtype).max)
    return clip(b, x, constant(-largest, "float32"), constant(largest, "float32"))


def power(b: Builder, x: Expr, exponent: Expr) -> Expr:
    """`x ** exponent` in the type of `x`. Relax has no power of integers."""
    dtype = dtype_of(x)
    count = arrays.number_in(exponent) or 0
    if count in (1, 2, 3) or (isinstance(count, int) and count > 0 and not is_float(dtype)):
        return _power_by_number(b, x, int(count))
    if is_float(dtype):
        return apply(b, relax.op.power, x, arrays.cast(b, exponent, dtype))
    if is_float(dtype_of(exponent)):
        operands = (arrays.cast(b, operand, "float64") for operand in (x, exponent))
        return arrays.cast(b, apply(b, relax.op.power, *operands), dtype)
    return _integer_power(b, *arrays.agree(b, [x, arrays.cast(b, exponent, "int64")]))


def _integer_power(b: Builder, x: Expr, exponent: Expr) -> Expr:
    """Squares and multiplies, for as many steps as the largest exponent has bits."""
    largest = reduce(b, relax.op.max, exponent, None, False)
    is_reached = apply(b, relax.op.less_equal, constant(1 << np.arange(63), "int64"), largest)
    bits = reduce(b, relax.op.sum, arrays.cast(b, is_reached, "int64"), None, False)
    shape = arrays.broadcast_shape(b, dims(x), dims(exponent))
    operands = (arrays.broadcast_to(b, each, shape) for each in (x, exponent))
    return b.emit_loops("power", power_by_squaring, *operands, bits)


def _power_by_number(b: Builder, x: Expr, count: int) -> Expr:
    if count == 1:
        return x
    root = _power_by_number(b, x, count // 2)
    square = b.emit(relax.op.multiply(root, root))
    return b.emit(relax.op.multiply(square, x)) if count % 2 else square


def remainder(x: Expr, y: Expr) -> Expr:
    """Python's `%`. For floats, Relax's `floor_mod` is `x - floor(x / y) * y`, which is inexact."""
    if not is_float(dtype_of(x)):
        return relax.op.floor_mod(x, y)
    rest = relax.op.mod(x, y)
    return relax.op.where(_signs_differ(rest, y), relax.op.add(rest, y), rest)


def floor_divide(x: Expr, y: Expr) -> Expr:
    """Python's `//`. The remainder is subtracted first, since `1 // 0.1` is 9 and not 10."""
    if not is_float(dtype_of(x)):
        return relax.op.floor_divide(x, y)
    zero, one, rest = constant(0, dtype_of(x)), constant(1, dtype_of(x)), relax.op.mod(x, y)
    truncated = relax.op.round(relax.op.divide(relax.op.subtract(x, rest), y))
    floored = relax.op.where(_signs_differ(rest, y), relax.op.subtract(truncated, one), truncated)
    return relax.op.where(relax.op.equal(y, zero), relax.op.divide(x, y), floored)


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    """Whether a truncated division left a remainder whose sign is not the divisor's."""
    zero = constant(0, dtype_of(divisor))
    differ = relax.op.logical_xor(relax.op.less(rest, zero), relax.op.less(divisor, zero))
    return relax.op.logical_and(differ, relax.op.greater(relax.op.abs(rest), zero))


def matmul(b: Builder, x: Expr, y: Expr, dtype: str | None = None) -> Expr:
    left, dtype = dims(x), dtype or dtype_of(x)
    right = arrays.replaced(dims(y), max(y.ty.ndim - 2, 0), left[-1])
    batch = arrays.broadcast_shape(b, left[:-2], right[:-2])
    x = arrays.fit(b, x, batch + left[-2:])
    y = arrays.fit(b, b.conform(y, right), batch + right[-2:])
    product = b.emit(relax.op.matmul(x, y, out_dtype=accumulator(dtype)))
    return arrays.cast(b, product, dtype)


def product_added(b: Builder, bias: Expr | None, x: Expr, y: Expr, beta: Any, alpha: Any) -> Expr:
    """`beta * bias + alpha * x @ y`. A half is rounded once, since the terms may cancel."""
    total = scaled(b, matmul(b, x, y, accumulator(dtype_of(x))), alpha)
    if bias is not None and beta != 0:
        total = apply(b, relax.op.add, total, scaled(b, widened(b, bias), beta))
    return arrays.cast(b, total, dtype_of(x))


def accumulator(dtype: str) -> str:
    """The type to sum in. Relax would sum halves in half precision, which stalls at 2048."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def widened(b: Builder, x: Expr) -> Expr:
    """`x` in its accumulator's type: a half as float32, and any other as it is."""
    return arrays.cast(b, x, accumulator(dtype_of(x)))


def scan(b: Builder, operator: Operator, x: Expr, axis: int) -> Expr:
    """A running sum or product. Floats are carried in float64, or a long one would drift."""
    wide = arrays.cast(b, x, "float64") if is_float(dtype_of(x)) else x
    scanned = arrays.cast(b, b.emit(operator(wide, axis)), accumulator(dtype_of(x)))
    return arrays.cast(b, scanned, dtype_of(x))


def reduce(
    b: Builder, operator: Operator, x: Expr, axes: Sequence[int] | None, keepdims: bool
) -> Expr:
    """A Relax reduction over the given axes, or all of them, on a tensor of any type and rank."""
    dtype, rank = dtype_of(x), x.ty.ndim
    if rank == 0:
        return x
    axes = sorted(arrays.axis_of(axis, rank) for axis in axes) if axes else list(range(rank))
    wide = arrays.cast(b, x, "int32" if dtype == "bool" else accumulator(dtype))
    if dtype == "bool":  # Counting also gives the right answer for no elements.
        operator = relax.op.prod if operator in (relax.op.min, relax.op.prod) else relax.op.sum
    if operator is relax.op.mean and not is_float(dtype):  # Relax's is int64, whatever it declares.
        count = b.most(math.prod(dims(x)[axis] for axis in axes), 1)
        total = reduce(b, relax.op.sum, arrays.cast(b, x, "int64"), axes, keepdims)
        return arrays.cast(b, b.emit(total / arrays.cast(b, count, "int64")), dtype)
    return arrays.cast(b, b.emit(operator(wide, axes, keepdims)), dtype)


def position_of(b: Builder, extreme: Operator, x: Expr, axis: int, keepdims: bool) -> Expr:
    """Where the first maximum or minimum along an axis is, or the first NaN."""
    b.require(dims(x)[axis] > 0)
    x = arrays.cast(b, x, "int32" if dtype_of(x) == "bool" else accumulator(dtype_of(x)))
    search = relax.op.argmax if extreme is relax.op.max else relax.op.argmin
    return arrays.cast(b, b.emit(search(x, axis, keepdims)), "int64")


def shift(operator: Operator, x: Expr, count: Expr) -> Expr:
    """A shift by any count. The machine's own instruction wraps the count around."""
    dtype = dtype_of(x)
    zero, top = constant(0, dtype), constant(np.iinfo(dtype).bits - 1, dtype)
    fits = relax.op.logical_and(
        relax.op.greater_equal(count, zero), relax.op.less_equal(count, top)
    )
    keeps_sign = operator is relax.op.right_shift and dtype.startswith("int")
    shifted = operator(x, relax.op.where(fits, count, top))
    return shifted if keeps_sign else relax.op.where(fits, shifted, zero)


def bit_fields(b: Builder, x: Expr, width: int) -> Expr:
    """Each unsigned integer as several of `width` bits along the last axis, the lowest first."""
    dtype, (*outer, length) = dtype_of(x), dims(x)
    shifts = np.arange(0, np.iinfo(dtype).bits, width)
    shifted = relax.op.right_shift(arrays.unsqueeze(b, x, [-1]), constant(shifts, dtype))
    fields = b.emit(relax.op.bitwise_and(shifted, constant(2**width - 1, dtype)))
    return arrays.reshape(b, fields, [*outer, length * len(shifts)])


def log1p(b: Builder, x: Expr) -> Expr:
    x = arrays.cast(b, x, "float64")
    return b.emit(_near_zero(x, relax.op.log(relax.op.add(x, constant(1, "float64"))), -0.5))


def expm1(b: Builder, x: Expr) -> Expr:
    x = arrays.cast(b, x, "float64")
    return b.emit(_near_zero(x, relax.op.subtract(relax.op.exp(x), constant(1, "float64")), 0.5))


def _near_zero(x: Expr, direct: Expr, curvature: float) -> Expr:
    """`x + curvature * x * x` where adding one would round `x` away, and `direct` elsewhere."""
    series = relax.op.add(x, relax.op.multiply(relax.op.square(x), constant(curvature, "float64")))
    return relax.op.where(relax.op.less(relax.op.abs(x), constant(1e-5, "float64")), series, direct)
