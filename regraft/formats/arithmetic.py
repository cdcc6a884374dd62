"""Arithmetic that both importers need, where the Relax operator alone means something else."""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from regraft import ops
from regraft.formats import arrays
from regraft.formats.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float

Operator = Callable[..., Expr]

_SORTABLE = ("float32", "float64", "int32", "int64")


def apply(b: Builder, operator: Operator, *operands: Expr) -> Expr:
    """An elementwise operator on tensors that broadcast together."""
    return b.emit(operator(*arrays.agree(b, operands)))


def maximum(x: Expr, y: Expr) -> Expr:
    return _keeping_nan(relax.op.maximum, relax.op.logical_or, x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    return _keeping_nan(relax.op.minimum, relax.op.logical_and, x, y)


def _keeping_nan(operator: Operator, on_bools: Operator, x: Expr, y: Expr) -> Expr:
    if dtype_of(x) == "bool":
        return on_bools(x, y)
    result = operator(x, y)
    for operand in (x, y):
        if _may_be_nan(operand):
            result = relax.op.where(relax.op.isnan(operand), operand, result)
    return result


def _may_be_nan(x: Expr) -> bool:
    if isinstance(x, tvm.ir.GenericConst):
        values = x.value.numpy()
        return bool((values != values).any())
    return is_float(dtype_of(x))


def power(b: Builder, x: Expr, exponent: Expr) -> Expr:
    """`x ** exponent` in the type of `x`. Relax has no power of integers."""
    dtype = dtype_of(x)
    if isinstance(exponent, tvm.ir.GenericConst) and exponent.ty.ndim == 0:
        count = exponent.value.numpy().item()
        if count in (1, 2, 3):
            return _product(b, [x] * int(count))
    if is_float(dtype):
        return apply(b, relax.op.power, x, arrays.cast(b, exponent, dtype))
    if is_float(dtype_of(exponent)):
        operands = (arrays.cast(b, operand, "float64") for operand in (x, exponent))
        return arrays.cast(b, apply(b, relax.op.power, *operands), dtype)
    return _integer_power(b, *arrays.agree(b, [x, arrays.cast(b, exponent, "int64")]))


def _integer_power(b: Builder, x: Expr, exponent: Expr) -> Expr:
    """By squaring, over the six bits of an exponent that does not overflow."""
    one, zero = constant(1, dtype_of(x)), constant(0, "int64")
    factors, square = [], x
    for bit in range(6):
        is_set = relax.op.not_equal(
            relax.op.bitwise_and(exponent, constant(1 << bit, "int64")), zero
        )
        factors.append(b.emit(relax.op.where(is_set, square, one)))
        square = b.emit(relax.op.multiply(square, square))
    # Beyond those bits, and below zero, only 1 and -1 leave anything.
    within = relax.op.equal(relax.op.right_shift(exponent, constant(6, "int64")), zero)
    survives = relax.op.logical_or(within, relax.op.equal(relax.op.abs(x), one))
    return b.emit(relax.op.where(survives, _product(b, factors), constant(0, dtype_of(x))))


def _product(b: Builder, factors: Sequence[Expr]) -> Expr:
    result = factors[0]
    for factor in factors[1:]:
        result = b.emit(relax.op.multiply(result, factor))
    return result


def remainder(x: Expr, y: Expr) -> Expr:
    """With the sign of the divisor. For floats Relax computes `x - floor(x / y) * y`, inexactly."""
    if not is_float(dtype_of(x)):
        return relax.op.floor_mod(x, y)
    zero, rest = constant(0, dtype_of(x)), relax.op.mod(x, y)
    signs_differ = relax.op.not_equal(relax.op.less(rest, zero), relax.op.less(y, zero))
    adjust = relax.op.logical_and(signs_differ, relax.op.not_equal(rest, zero))
    return relax.op.where(adjust, relax.op.add(rest, y), rest)


def matmul(b: Builder, x: Expr, y: Expr) -> Expr:
    left, dtype = dims(x), dtype_of(x)
    right = arrays.replaced(dims(y), max(y.ty.ndim - 2, 0), left[-1])
    batch = arrays.broadcast_shape(left[:-2], right[:-2])
    x = arrays.fit(b, x, batch + left[-2:])
    y = arrays.fit(b, b.conform(y, right), batch + right[-2:])
    return arrays.cast(b, b.emit(relax.op.matmul(x, y, out_dtype=accumulator(dtype))), dtype)


def accumulator(dtype: str) -> str:
    """The type to sum in. Relax would sum halves in half precision, which stalls at 2048."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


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
    return arrays.cast(b, b.emit(operator(wide, axes, keepdims)), dtype)


def top_k(b: Builder, x: Expr, axis: int, k: Size, largest: bool) -> list[Expr]:
    """The first `k` values along an axis in sorted order, and their positions."""
    b.require(k <= dims(x)[axis])
    if isinstance(k, int) and k > 0 and dtype_of(x) in _SORTABLE:
        both = b.emit(relax.op.topk(x, k, axis, "both", largest, "int64"))
        return [b.emit(both[0]), b.emit(both[1])]
    order = arrays.narrow(b, sorting_order(b, x, axis, largest), axis, arrays.Window(0, k))
    return [b.emit(ops.gather_elements(x, order, axis)), order]


def sorting_order(b: Builder, x: Expr, axis: int, descending: bool) -> Expr:
    keys = x if dtype_of(x) in _SORTABLE else arrays.cast(b, x, "float64")
    return b.emit(relax.op.argsort(keys, axis, descending, "int64"))
