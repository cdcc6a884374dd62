"""Operators that compute each element of their result from one element of each operand."""

import functools
import math
from collections.abc import Callable, Sequence

from regraft.describing.dense.elements import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    Describer,
    broadcast,
    expect,
    is_held_by,
    literal,
    widened,
)
from regraft.graph.value import Value
from regraft.indexing.access import Access, Load
from regraft.indexing.analysis.tables import formula_for
from regraft.indexing.integers.algebra import Loop, atoms
from regraft.indexing.reference import ELEMENTARY, NOT_IN_RELAX
from regraft.indexing.scalars import Scalar, apply, cast, integer, number

Formula = Callable[..., Scalar]

DESCRIBERS: dict[str, Describer] = {}
_SIGNED = (*FLOATS, *INTEGERS)


def _define(name: str, dtypes: Sequence[str], formula: Formula) -> None:
    """`formula` takes an element of each operand, and then the values of the attributes."""

    def describe(call: Value, loops: Sequence[Loop]) -> Scalar:
        operands = [broadcast(x, loops) for x in call.operands]
        expect(all(x.dtype == operands[-1].dtype in dtypes for x in operands))
        return formula(*operands, *call.attrs.values())

    DESCRIBERS[name] = describe


def _step(function: str) -> Formula:
    return functools.partial(apply, function)


def with_number(function: str, x: Scalar, value: float) -> Scalar:
    return apply(function, x, number(value, x.dtype))


def reciprocal(x: Scalar) -> Scalar:
    return apply("divide", number(1, x.dtype), x)


def _in_float32(formula: Formula) -> Formula:
    return lambda x, *attributes: cast(formula(widened(x), *attributes), x.dtype)


def _ordered(function: str, is_swapped: bool = False) -> Formula:
    return lambda x, y: apply(function, *((y, x) if is_swapped else (x, y)))


def _one_plus_exp_of_negative(x: Scalar) -> Scalar:
    return with_number("add", apply("exp", apply("negative", x)), 1)


def _gated(x: Scalar, gate: Scalar) -> Scalar:
    return apply("multiply", with_number("multiply", x, 0.5), with_number("add", gate, 1))


def _gelu(x: Scalar) -> Scalar:
    return _gated(x, apply("erf", with_number("multiply", x, math.sqrt(0.5))))


def _gelu_tanh(x: Scalar) -> Scalar:
    cubic = with_number("multiply", apply("multiply", apply("multiply", x, x), x), 0.044715)
    inner = with_number("multiply", apply("add", x, cubic), math.sqrt(2 / math.pi))
    return _gated(x, apply("tanh", inner))


def _leaky_relu(x: Scalar, slope: float) -> Scalar:
    return apply("where", with_number("less", x, 0), with_number("multiply", x, slope), x)


def _floor_divide(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype in INTEGERS:
        return apply("floor_divide", x, y)
    return apply("floor", apply("divide", x, y))


def _floor_mod(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype in INTEGERS:
        return apply("remainder", x, y)
    return apply("subtract", x, apply("multiply", _floor_divide(x, y), y))


def _sign(x: Scalar) -> Scalar:
    """Zero for a NaN."""
    above, below = apply("less", number(0, x.dtype), x), with_number("less", x, 0)
    return apply("subtract", cast(above, x.dtype), cast(below, x.dtype))


def _is_infinite(x: Scalar) -> Scalar:
    return with_number("equal", apply("abs", x), math.inf)


for _name in ("add", "subtract", "multiply", "minimum", "maximum", "negative", "abs", "divide"):
    _define(_name, _SIGNED, _step(_name))
for _name in ("sqrt", "floor", "ceil", "trunc", "isnan", *ELEMENTARY):
    if _name not in NOT_IN_RELAX:
        _define(_name, FLOATS, _step(_name))
for _name in ("and", "or", "xor"):
    _define(f"bitwise_{_name}", ("bool", *INTEGERS), _step(f"bitwise_{_name}"))
    _define(f"logical_{_name}", ("bool",), _step(f"bitwise_{_name}"))
for _less, _greater in (("less", "greater"), ("less_equal", "greater_equal")):
    _define(_less, _SIGNED, _ordered(_less))
    _define(_greater, _SIGNED, _ordered(_less, is_swapped=True))

_define("bitwise_not", ("bool", *INTEGERS), _step("invert"))
_define("logical_not", ("bool",), _step("invert"))
_define("equal", NUMBERS, _step("equal"))
_define("not_equal", NUMBERS, lambda x, y: apply("invert", apply("equal", x, y)))
_define("floor_divide", _SIGNED, _floor_divide)
_define("floor_mod", _SIGNED, _floor_mod)
_define("mod", _SIGNED, _step("fmod"))
_define("sign", _SIGNED, _sign)
_define("round", FLOATS, _step("rint"))
_define("square", _SIGNED, lambda x: apply("multiply", x, x))
_define("isinf", FLOATS, _is_infinite)
_define("isfinite", FLOATS, lambda x: with_number("less", apply("abs", x), math.inf))
_define("rsqrt", FLOATS, _in_float32(lambda x: reciprocal(apply("sqrt", x))))
_define("sigmoid", FLOATS, _in_float32(lambda x: reciprocal(_one_plus_exp_of_negative(x))))
_define("nn.silu", FLOATS, _in_float32(lambda x: apply("divide", x, _one_plus_exp_of_negative(x))))
_define("nn.relu", _SIGNED, lambda x: with_number("maximum", x, 0))
_define("nn.gelu", FLOATS, _in_float32(_gelu))
_define("nn.gelu_tanh", FLOATS, _in_float32(_gelu_tanh))
_define("nn.leakyrelu", FLOATS, _in_float32(_leaky_relu))


def _where(call: Value, loops: Sequence[Loop]) -> Scalar:
    condition, then, otherwise = (broadcast(x, loops) for x in call.operands)
    return apply("where", cast(condition, "bool"), then, otherwise)


def _astype(call: Value, loops: Sequence[Loop]) -> Scalar:
    x = broadcast(call.operands[0], loops)
    # By way of float32, these would round twice.
    expect(x.dtype != "float64" or call.dtype not in ("float16", "bfloat16"))
    return cast(x, call.dtype)


def _clip(call: Value, loops: Sequence[Loop]) -> Scalar:
    x, *bounds = call.operands
    expect(x.dtype in FLOATS or all(is_held_by(x.dtype, bound) for bound in bounds))
    low, high = (literal(bound, x.dtype) for bound in bounds)
    return apply("minimum", apply("maximum", broadcast(x, loops), low), high)


def _shift(call: Value, loops: Sequence[Loop]) -> Scalar:
    """Counts that rise in even steps, as those of packed fields do, become arithmetic on a loop.

    The compiler can then see that they are in range, and unroll the loop into constant shifts.
    """
    x, count = (broadcast(each, loops) for each in call.operands)
    expect(x.dtype == count.dtype in INTEGERS)
    if (
        isinstance(count, Access)
        and (array := call.operands[1].array) is not None
        and array.size > 1
    ):
        formula = formula_for(Load(count.tensor, count.offset), array)
        if formula is not None and not any(isinstance(atom, Load) for atom in atoms(formula)):
            count = cast(integer(formula), x.dtype)
    return apply(call.op, x, count)


DESCRIBERS |= {"left_shift": _shift, "right_shift": _shift}
DESCRIBERS |= {"where": _where, "astype": _astype, "clip": _clip}
