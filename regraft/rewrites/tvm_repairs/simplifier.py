"""Keeps TVM from simplifying arithmetic as if floats were real and integers had no limit.

It does so where it sees a number, or one tensor twice. A rewrite can bring either about: a read
of a filled tensor becomes a number, and `x - x[:]` becomes `x - x`.
"""

import math
from collections.abc import Mapping

from tvm import tirx

from regraft.describing.views import traced
from regraft.graph.build import build
from regraft.graph.value import RETURN, Value
from regraft.indexing.analysis.composition import whole
from regraft.rewrites.tvm_repairs.nans import is_nan, with_operands

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "floor_divide", "floor_mod")
_CONVERSIONS = ("astype", "full", "full_like")
_REFLEXIVE = ("equal", "less_equal", "greater_equal")
_COMPARISONS = (*_REFLEXIVE, "not_equal", "less", "greater")
_LARGE_SCALE = 2**16


def shielded(value: Value, scales: dict[Value, float]) -> Value | None:
    """A replacement for `value` if TVM would simplify it wrongly. It has to see all, in order."""
    scales[value] = scale = _scale(value, scales)
    return _with_numbers_hidden(value, scale) or _without_repeat(value) or _on_bytes(value)


def with_negation_hidden(value: Value) -> Value | None:
    """On a GPU TVM inlines comparisons, and takes `not x < y` for `y <= x`, which NaN refutes."""
    if value.op not in ("logical_not", "bitwise_not"):
        return None
    [x] = value.operands
    return build.logical_xor(x, build.const(True, "bool")) if x.dtype == "bool" else None


def _number(value: Value) -> float | None:
    array = value.array if value.rank == 0 else None
    return None if array is None else array.item()


def _scale(value: Value, scales: Mapping[Value, float]) -> float:
    """The product of the literals that an integer tensor has been multiplied by, up to a limit."""
    if value.op == RETURN or not value.dtype.startswith(("int", "uint")):
        return 1
    if (number := _number(value)) is not None:
        return abs(number)
    known = [scales.get(operand, 1) for operand in value.operands]
    return min(math.prod(known) if value.op == "multiply" else max(known, default=1), _LARGE_SCALE)


def _with_numbers_hidden(value: Value, scale: float) -> Value | None:
    if value.op not in (*_ARITHMETIC, *_CONVERSIONS):
        return None
    inputs = [_hidden(x) if _misleads(x, value, scale) else x for x in value.operands]
    return None if inputs == value.operands else with_operands(value, *inputs)


def _misleads(operand: Value, user: Value, scale: float) -> bool:
    if (number := _number(operand)) is None:
        return False
    if user.op in _CONVERSIONS:
        # TVM fails to compile a literal that is out of range, and writes a fill as a float32.
        is_wide_fill = user.op != "astype" and user.dtype == "float64"
        return not _is_in_range(number, "float32" if is_wide_fill else user.dtype)
    if operand.dtype in _FLOATS:
        return number == 0  # It takes `nan * 0` for 0, and `-0.0 + 0` for -0.0.
    # Its bounds on a product saturate, and it may then take the product for the largest int64.
    return user.op == "multiply" and scale >= _LARGE_SCALE


def _is_in_range(number: float, dtype: str) -> bool:
    if dtype in _FLOATS or dtype.startswith(("int", "uint")):
        return bool(tirx.min_value(dtype).value <= number <= tirx.max_value(dtype).value)
    return math.isfinite(number)


def _hidden(number: Value) -> Value:
    """The number as a reshaped vector. TVM inlines only constants of rank zero."""
    assert number.array is not None
    return build.reshape(build.const(number.array.reshape(1), number.dtype), ())


def _without_repeat(value: Value) -> Value | None:
    """Once it has fused them, TVM takes `nan - nan` for 0 and `nan == nan` for true."""
    if value.op != "subtract" and value.op not in _REFLEXIVE:
        return None
    x, y = value.operands
    if x.dtype not in _FLOATS or not _have_the_same_elements(x, y):
        return None
    if value.op == "subtract":
        return build.add(x, build.negative(x))
    return build.logical_not(is_nan(x))


def _have_the_same_elements(x: Value, y: Value) -> bool:
    """On a GPU TVM inlines views, and so sees through them."""
    if x.known_shape is None or x.known_shape != y.known_shape:
        return x is y
    return traced(whole(x).source) == traced(whole(y).source)


def _on_bytes(value: Value) -> Value | None:
    """TVM compares bools as floats, which LLVM refuses."""
    if value.op not in _COMPARISONS or value.operands[0].dtype != "bool":
        return None
    comparison: Value = getattr(build, value.op)(
        *(build.astype(x, "uint8") for x in value.operands)
    )
    return comparison
