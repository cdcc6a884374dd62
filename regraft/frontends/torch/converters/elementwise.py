"""Converters for elementwise arithmetic, with PyTorch's promotion of types."""

import functools
from typing import Any

import numpy as np
import tvm
from tvm import relax

from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.arithmetic import Operator, accumulator, apply
from regraft.frontends.builder import Builder, Expr, constant, dims, dtype_of, is_float
from regraft.frontends.torch.registry import Node, common_dtype, converts, result_dtype

_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp log logical_and logical_not "
    "logical_or logical_xor rsqrt sigmoid sign sin sinh sqrt tan tanh"
)
# These compute in the type of their result.
_PROMOTING: dict[str, Operator] = {
    **{name: getattr(relax.op, name) for name in _SAME_NAME.split()},
    "__lshift__": functools.partial(arithmetic.shift, relax.op.left_shift),
    "__rshift__": functools.partial(arithmetic.shift, relax.op.right_shift),
    "bitwise_and": relax.op.bitwise_and,
    "bitwise_left_shift": functools.partial(arithmetic.shift, relax.op.left_shift),
    "bitwise_not": relax.op.bitwise_not,
    "bitwise_or": relax.op.bitwise_or,
    "bitwise_right_shift": functools.partial(arithmetic.shift, relax.op.right_shift),
    "bitwise_xor": relax.op.bitwise_xor,
    "div": relax.op.divide,
    "fmod": relax.op.mod,
    "maximum": arithmetic.maximum,
    "minimum": arithmetic.minimum,
    "mul": relax.op.multiply,
    "neg": relax.op.negative,
    "reciprocal": lambda x: relax.op.divide(constant(1, dtype_of(x)), x),
    "relu": relax.op.nn.relu,
    "remainder": arithmetic.remainder,
    "silu": relax.op.nn.silu,
}
_ON_BOOLS: dict[str, Operator] = {
    "abs": lambda x: x,
    "bitwise_and": relax.op.logical_and,
    "bitwise_not": relax.op.logical_not,
    "bitwise_or": relax.op.logical_or,
    "bitwise_xor": relax.op.logical_xor,
    "mul": relax.op.logical_and,
    "sign": lambda x: x,
}
_COMPARISONS: dict[str, Operator] = {
    "eq": relax.op.equal,
    "ge": relax.op.greater_equal,
    "gt": relax.op.greater,
    "le": relax.op.less_equal,
    "lt": relax.op.less,
    "ne": relax.op.not_equal,
}
_ROUNDINGS: dict[str, Operator] = {
    "ceil": relax.op.ceil,
    "floor": relax.op.floor,
    "round.default": relax.op.round,
    "trunc": relax.op.trunc,
}


def promoted(b: Builder, node: Node, *operands: Any) -> list[Expr]:
    """The operands in the result's type. Halves are then widened to float32, as in PyTorch."""
    dtype = result_dtype(node)
    return [arrays.cast(b, _rounded(b, x, dtype), accumulator(dtype)) for x in operands]


def _rounded(b: Builder, x: Any, dtype: str) -> Any:
    """`x` in `dtype`. A number stays a number, so that its constant needs no cast."""
    if isinstance(x, int | float):
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(dtype).item()
    return arrays.cast(b, x, dtype)


def _is_single(x: Any) -> bool:
    return not arrays.is_tensor(x) or all(map(arrays.is_one, dims(x)))


def _with_factor(b: Builder, node: Node, x: Any, y: Any) -> list[Expr]:
    """The operands of a product or quotient. Unlike the others, a single `y` is not rounded."""
    if not _is_single(y):
        return promoted(b, node, x, y)
    return [*promoted(b, node, x), arrays.cast(b, y, accumulator(result_dtype(node)))]


def _promoting(name: str, b: Builder, node: Node, *operands: Any) -> Expr:
    table = _PROMOTING | _ON_BOOLS if result_dtype(node) == "bool" else _PROMOTING
    converted = (_with_factor if name in ("mul", "div") else promoted)(b, node, *operands)
    if name in ("fmod", "remainder"):
        _check_divisor(b, operands[1], *converted)
    return apply(b, table[name], *converted)


def _check_divisor(b: Builder, given: Any, x: Expr, y: Expr) -> None:
    """`given` is `y` before its cast. If that is a size, the check need not read a tensor."""
    if not is_float(dtype_of(y)):
        is_size = tvm.ir.is_prim_expr(given) and str(given.ty.dtype) == dtype_of(y)
        shape = arrays.broadcast_shape(b, dims(x), dims(y))
        checks.require_divisor(b, given if is_size else y, shape)


def _comparing(name: str, b: Builder, node: Node, *operands: Any) -> Expr:
    dtype = common_dtype(*node.args)
    if not is_float(dtype) and not all(map(arrays.is_tensor, operands)):
        dtype = dtype if dtype == "bool" else "int64"  # The number may not fit a narrower type.
    dtype = "uint8" if dtype == "bool" and name not in ("eq", "ne") else dtype
    return apply(b, _COMPARISONS[name], *(arrays.cast(b, x, dtype) for x in operands))


def _rounding(name: str, b: Builder, node: Node, x: Expr) -> Expr:
    return _ROUNDINGS[name](*promoted(b, node, x)) if is_float(dtype_of(x)) else x


for _table, _converter in (
    (_PROMOTING, _promoting),
    (_COMPARISONS, _comparing),
    (_ROUNDINGS, _rounding),
):
    for _name in _table:
        converts(_name)(functools.partial(_converter, _name))


def _times_alpha(b: Builder, node: Node, y: Expr, alpha: Any) -> Expr:
    return arithmetic.scaled(b, y, _rounded(b, alpha, result_dtype(node)))


@converts("add")
def add(b: Builder, node: Node, x: Any, y: Any, alpha: Any = 1) -> Expr:
    x, y = promoted(b, node, x, y)
    operator = relax.op.logical_or if dtype_of(x) == "bool" else relax.op.add
    return apply(b, operator, x, _times_alpha(b, node, y, alpha))


@converts("sub")
def sub(b: Builder, node: Node, x: Any, y: Any, alpha: Any = 1) -> Expr:
    x, y = promoted(b, node, x, y)
    return apply(b, relax.op.subtract, x, _times_alpha(b, node, y, alpha))


@converts("div.Tensor_mode", "div.Scalar_mode", "floor_divide")
def divide(b: Builder, node: Node, x: Any, y: Any, rounding: str | None = "floor") -> Expr:
    given, (x, y) = y, arrays.agree(b, _with_factor(b, node, x, y))
    _check_divisor(b, given, x, y)
    if rounding == "floor":
        return arithmetic.floor_divide(x, y)
    quotient = apply(b, relax.op.divide, x, y)
    if not rounding or not is_float(dtype_of(x)):
        return quotient
    return relax.op.trunc(quotient if _is_single(given) else promoted(b, node, quotient)[0])


@converts("pow")
def power(b: Builder, node: Node, x: Any, exponent: Any) -> Expr:
    if isinstance(exponent, float) and abs(exponent) == 0.5:  # A root differs at -inf and -0.
        return (relax.op.sqrt if exponent > 0 else relax.op.rsqrt)(*promoted(b, node, x))
    return arithmetic.power(b, *promoted(b, node, x, exponent))


@converts("log2", "log10")
def logarithm(b: Builder, node: Node, x: Expr) -> Expr:
    """A logarithm in double precision, so that a power of the base gives a whole number."""
    base = constant(2 if "log2" in str(node.target) else 10, "float64")
    return relax.op.divide(relax.op.log(arrays.cast(b, x, "float64")), relax.op.log(base))


@converts("expm1", "log1p")
def near_zero(b: Builder, node: Node, x: Expr) -> Expr:
    return (arithmetic.expm1 if "expm1" in str(node.target) else arithmetic.log1p)(b, x)


@converts("clamp", "hardtanh")
def clamp(b: Builder, node: Node, x: Expr, low: Any, high: Any) -> Expr:
    bounds = (None if each is None else promoted(b, node, each)[0] for each in (low, high))
    return arithmetic.clip(b, promoted(b, node, x)[0], *bounds)


@converts("where.self")
def where(b: Builder, node: Node, condition: Expr, x: Any, y: Any) -> Expr:
    x, y = (arrays.cast(b, each, result_dtype(node)) for each in (x, y))
    return apply(b, relax.op.where, arrays.cast(b, condition, "bool"), x, y)


@converts("isnan", "isinf")
def classify(b: Builder, node: Node, x: Expr) -> Expr:
    test = relax.op.isnan if "isnan" in str(node.target) else relax.op.isinf
    return test(x if dtype_of(x) == "float64" else arrays.cast(b, x, "float32"))


@converts("gelu")
def gelu(b: Builder, node: Node, x: Expr, approximate: str) -> Expr:
    operator = relax.op.nn.gelu_tanh if approximate == "tanh" else relax.op.nn.gelu
    return operator(*promoted(b, node, x))


@converts("_softmax", "_log_softmax")
def softmax(b: Builder, node: Node, x: Expr, dim: int, half_to_float: bool) -> Expr:
    operator = relax.op.nn.log_softmax if "log" in str(node.target) else relax.op.nn.softmax
    result = operator(*promoted(b, node, arrays.at_least_1d(b, x)), dim)
    return arrays.reshape(b, b.emit(result), dims(x))
