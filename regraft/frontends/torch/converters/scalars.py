"""Converters for Python's numbers: sizes, `item()`, arithmetic on them, and assertions.

An int or a bool is a symbolic expression. A float that is not a literal is a tensor of rank zero.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from tvm import relax, tirx

from regraft.frontends import arithmetic, arrays, checks
from regraft.frontends.builder import (
    LONGEST,
    Builder,
    Expr,
    Size,
    dims,
    dtype_of,
    equal,
    is_float,
    prim,
)
from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import CONVERTERS, Node, converts


def _power(b: Builder, x: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int):
        raise ModelError("a symbolic exponent is not supported")
    return math.prod([x] * exponent)


def _joined(logical: Callable[..., Any], bitwise: Callable[..., Any], x: Any, y: Any) -> Any:
    """Python's `&` or `|`: logical on conditions, since TVM cannot simplify the bitwise form."""
    x, y = prim(x), prim(y)
    return (logical if str(x.ty.dtype) == str(y.ty.dtype) == "bool" else bitwise)(x, y)


ON_SIZES: dict[str, Callable[..., Any]] = {
    "abs": lambda b, x: b.most(x, -x),
    "add": lambda b, x, y: x + y,
    "and_": lambda b, x, y: _joined(tirx.all, operator.and_, x, y),
    "eq": lambda b, x, y: equal(x, y),
    "floordiv": lambda b, x, y: x // checks.size_divisor(b, y),
    "ge": lambda b, x, y: x >= y,
    "gt": lambda b, x, y: x > y,
    "le": lambda b, x, y: x <= y,
    "lt": lambda b, x, y: x < y,
    "mod": lambda b, x, y: x % checks.size_divisor(b, y),
    "mul": lambda b, x, y: x * y,
    "ne": lambda b, x, y: tirx.NE(prim(x), prim(y)),
    "neg": lambda b, x: -x,
    "or_": lambda b, x, y: _joined(tirx.any, operator.or_, x, y),
    "pos": lambda b, x: x,
    "pow": _power,
    "sub": lambda b, x, y: x - y,
    "sym_ite": Builder.choose,
    "sym_max": Builder.most,
    "sym_min": Builder.least,
    "sym_not": lambda b, x: tirx.Not(prim(x)),
    "sym_sum": lambda b, terms: functools.reduce(operator.add, terms),
}
_ON_FLOATS: dict[str, arithmetic.Operator] = {
    "_sym_sqrt": relax.op.sqrt,
    "abs": relax.op.abs,
    "add": relax.op.add,
    "ceil": relax.op.ceil,
    "eq": relax.op.equal,
    "floor": relax.op.floor,
    "floordiv": arithmetic.floor_divide,
    "ge": relax.op.greater_equal,
    "gt": relax.op.greater,
    "le": relax.op.less_equal,
    "lt": relax.op.less,
    "mul": relax.op.multiply,
    "ne": relax.op.not_equal,
    "neg": relax.op.negative,
    "pow": relax.op.power,
    "round": relax.op.round,
    "sub": relax.op.subtract,
    "sym_float": lambda x: x,
    "sym_int": relax.op.trunc,
    "sym_max": relax.op.maximum,
    "sym_min": relax.op.minimum,
    "sym_sqrt": relax.op.sqrt,
    "truediv": relax.op.divide,
    "trunc": relax.op.trunc,
}


def _python_operator(name: str, b: Builder, node: Node, *operands: Any) -> Any:
    has_float = any(isinstance(x, float) or arrays.is_tensor(x) for x in operands)
    if name in ON_SIZES and not has_float:
        return b.simplify(ON_SIZES[name](b, *operands))
    if name not in _ON_FLOATS:
        raise ModelError("it is not supported on floats")
    if name in ("truediv", "floordiv"):  # Python raises, even for floats.
        _check_divisor(b, operands[1])
    result = arithmetic.apply(
        b, _ON_FLOATS[name], *(arrays.cast(b, x, "float64") for x in operands)
    )
    if isinstance(node.meta["val"], float | torch.SymFloat):
        return result
    return _as_symbol(b, node, result)


def _check_divisor(b: Builder, y: Any) -> None:
    if arrays.is_tensor(y):
        checks.require_none(b, relax.op.equal(y, arrays.cast(b, 0, "float64")), "zero_divisors")
    elif not isinstance(y, float):
        checks.require_divisor(b, y)


CONVERTERS.update({n: functools.partial(_python_operator, n) for n in ON_SIZES | _ON_FLOATS})


def _as_symbol(b: Builder, node: Node, x: Expr) -> Size:
    """The integer or the truth value in a tensor of one element."""
    example = node.meta["val"]
    if dtype_of(x) == "bool":
        return equal(b.read_sizes(x, node.name)[0], 1)
    if isinstance(example, int):
        return example
    if example.node.shape_env.bound_sympy(example.node.expr).lower < 0:
        (number,) = b.read_integers(x)
        b.check(tirx.all(number > -LONGEST, number < LONGEST))  # Beyond these it is clamped.
        return number
    (size,) = b.read_sizes(x, node.name)
    b.check(size >= 0)
    return size


@converts("_local_scalar_dense", "item")
def item(b: Builder, node: Node, x: Expr) -> Expr | Size:
    if is_float(dtype_of(x)):
        return arrays.cast(b, arrays.reshape(b, x, []), "float64")
    return _as_symbol(b, node, x)


@converts("sym_size.int")
def size(b: Builder, node: Node, x: Expr, dim: int) -> Size:
    return dims(x)[dim]


@converts("sym_numel")
def numel(b: Builder, node: Node, x: Expr) -> Size:
    return b.simplify(math.prod(dims(x)))


@converts("_assert_scalar")
def assert_scalar(b: Builder, node: Node, condition: Size, message: str) -> None:
    b.require(condition, always=True)


@converts("_assert_async")
def assert_tensor(b: Builder, node: Node, condition: Expr, *message: str) -> None:
    fails = relax.op.logical_not(arrays.cast(b, condition, "bool"))
    checks.require_none(b, fails, f"failed assertions {message[0] if message else ''}".strip())


@converts("sym_constrain_range", "sym_constrain_range_for_size")
def constrain(b: Builder, node: Node, size: Size, low: int | None, high: int | None) -> None:
    b.require(True if low is None else size >= low)
    b.require(True if high is None else size <= high)


@converts("_assert_tensor_metadata")
def assert_metadata(b: Builder, node: Node, *facts: Any) -> None:
    """Emits nothing, since tracing has already checked it."""
