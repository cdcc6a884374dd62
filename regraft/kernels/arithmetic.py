"""The steps of a body as TIR, on scalars and on vectors, with NumPy's meaning.

Between steps a narrow float is a float32 that holds a rounded value, and a bool is a TIR bool.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from regraft.indexing.reference import ELEMENTARY, INTEGER_DIVISIONS
from regraft.kernels.code import Code, Expr, first_lanes
from regraft.kernels.elements import (
    Element,
    cast,
    lanes_of,
    reinterpret,
    rounded_to_high_half,
    splat,
    uint32_like,
)

_QUIET, _HIGH_HALF = 0x0040_0000, 0xFFFF_0000
_COMPARISONS = {"equal": tirx.EQ, "less": tirx.LT, "less_equal": tirx.LE}
OPERATORS = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul, "divide": tirx.Div}
_INTRINSICS = {
    name: getattr(tirx, name) for name in ("abs", "sqrt", "floor", "ceil", "trunc", "isnan")
}
_INTRINSICS["rint"] = tirx.nearbyint
_OF_INTEGERS = {
    "minimum": tirx.Min,
    "maximum": tirx.Max,
    "invert": tirx.bitwise_not,
    **{name: getattr(tirx, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
}
_OF_BOOLS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("bitwise_and", "multiply"), tirx.And),
    "bitwise_or": tirx.Or,
    "invert": tirx.Not,
    # TVM would compare bools as floats.
    "bitwise_xor": lambda x, y: tirx.NE(cast("uint8", x), cast("uint8", y)),
    "equal": lambda x, y: tirx.EQ(cast("uint8", x), cast("uint8", y)),
}


def working_type(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype


@dataclass(frozen=True)
class Arithmetic(ABC):
    """Emits steps into `code`. A back end says how to keep its compiler from changing them."""

    code: Code

    @abstractmethod
    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        """One of the `OPERATORS` on floats, rounded, and never fused with the next."""

    @abstractmethod
    def wrapping(self, function: str, left: Expr, right: Expr) -> Expr:
        """The "add", "subtract" or "multiply" of integers, which wraps round."""

    @abstractmethod
    def elementary(self, function: str, *operands: Expr) -> Expr:
        """One of `ELEMENTARY`, or "fmod", of float32 or float64."""

    def quotient(self, left: Expr, right: Expr) -> Expr:
        """Of integers, rounded towards zero. It does not overflow, and `right` is not zero."""
        return tirx.truncdiv(left, right)

    def keep(self, value: Expr) -> Expr:
        """`value`, computed here and read back from a local variable, which becomes a register.

        TVM then cannot simplify across steps, as if floats were real and integers had no limit.
        It would also copy a bound value into each use, in time that doubles with every step.
        """
        dtype, lanes = str(value.ty.dtype.with_lanes(1)), lanes_of(value)
        if dtype == "bool":
            return self.loaded(self.keep(self.stored(value, dtype)), dtype)
        return tirx.BufferLoad(self.code.array_of("value", value), [first_lanes(lanes)])

    def element(self, dtype: str) -> Element:
        return Element(dtype)

    def truncated(self, value: Expr, dtype: str) -> Expr:
        """A float as an integer."""
        return cast(dtype, value)

    def number(self, value: float, dtype: str, lanes: int = 1) -> Expr:
        if dtype == "bool":
            return splat(self.keep(tirx.const(bool(value))), lanes)
        exact = np.asarray(value).astype(dtype).astype(working_type(dtype))
        bits = exact.view(f"i{exact.itemsize}")
        # TVM refuses a large uint64, and cannot read back -0.0, NaN or an infinity as text.
        if bits == 0 or (exact != 0 and np.isfinite(exact) and dtype != "uint64"):
            literal = tirx.const(exact.item(), str(exact.dtype))
        else:
            literal = reinterpret(
                str(exact.dtype), self.keep(tirx.IntImm(str(bits.dtype), int(bits)))
            )
        return splat(self.keep(literal), lanes)

    def loaded(self, stored: Expr, dtype: str) -> Expr:
        """An element of memory, which has been kept, as a value to compute with."""
        if dtype == "bool":
            return tirx.NE(stored, splat(tirx.const(0, "uint8"), lanes_of(stored)))
        is_narrow = working_type(dtype) != dtype
        return self.keep(self.element(dtype).widened(stored)) if is_narrow else stored

    def stored(self, value: Expr, dtype: str) -> Expr:
        if dtype == "bfloat16":  # It has been rounded.
            return cast("uint16", reinterpret("uint32", value) >> uint32_like(16, value))
        return cast("uint8", value) if dtype == "bool" else self.element(dtype).narrowed(value)

    def apply(self, function: str, operands: Sequence[Expr], given: str, dtype: str) -> Expr:
        """A step whose last operand has the type `given`, and whose result has `dtype`."""
        lanes = max(map(lanes_of, operands))
        *others, last = (splat(each, lanes) for each in operands)
        # TVM would take `x - x` for zero, and `x == x` for true.
        last = self.keep(last) if others and operands[0].same_as(operands[-1]) else last
        if function == "where":
            return self.keep(tirx.Select(*others, last))
        if function == "astype":
            return self._converted(last, given, dtype)
        if function == "bitcast":
            return self.keep(reinterpret(dtype, last))
        if given == "bool":
            return self.keep(_OF_BOOLS[function](*others, last))
        if function in _COMPARISONS:
            return self.keep(_COMPARISONS[function](*others, last))
        if "float" in given:
            return self._rounded(self._of_floats(function, given, *others, last), dtype)
        return self.keep(self._of_integers(function, given, *others, last))

    def _of_floats(self, function: str, dtype: str, x: Expr, *others: Expr) -> Expr:
        if function in OPERATORS:
            return self.exactly(function, x, *others)
        if function in _INTRINSICS:
            return _INTRINSICS[function](x)
        if function in (*ELEMENTARY, "fmod"):
            return self.elementary(function, x, *others)
        if function == "negative":
            return self.exactly("multiply", x, self.number(-1, dtype, lanes_of(x)))
        [y] = others
        # Between 0.0 and -0.0, NumPy keeps the first only in float16.
        beats = tirx.LE if dtype == "float16" else tirx.LT
        is_first = beats(x, y) if function == "minimum" else beats(y, x)
        return tirx.Select(tirx.Or(is_first, tirx.isnan(x)), x, y)

    def _of_integers(self, function: str, dtype: str, x: Expr, *others: Expr) -> Expr:
        if function in _OF_INTEGERS:
            return _OF_INTEGERS[function](x, *others)
        if function in ("left_shift", "right_shift"):
            return self._shifted(function, dtype, x, *others)
        if function in INTEGER_DIVISIONS:
            return self._divided(function, dtype, x, *others)
        if others:
            return self.wrapping(function, x, *others)
        zero = self.number(0, dtype, lanes_of(x))
        negated = self.wrapping("subtract", zero, x)
        return negated if function == "negative" else tirx.Select(tirx.LT(x, zero), negated, x)

    def _divided(self, function: str, dtype: str, x: Expr, y: Expr) -> Expr:
        """The machine's own division traps on a zero, and on the least integer over -1."""

        def step(function: str, *operands: Expr) -> Expr:
            return self.apply(function, operands, dtype, dtype)

        zero, one = self.number(0, dtype), self.number(1, dtype)
        traps = is_zero = step("equal", y, zero)
        if is_signed := dtype.startswith("int"):
            is_least = step("equal", x, self.number(np.iinfo(dtype).min, dtype))
            traps = tirx.Or(is_zero, tirx.And(is_least, step("equal", y, self.number(-1, dtype))))
        y = step("where", traps, one, y)
        quotient = self.keep(self.quotient(step("where", is_zero, zero, x), y))
        rest = step("where", is_zero, zero, step("subtract", x, step("multiply", quotient, y)))
        if is_signed and function in ("floor_divide", "remainder"):
            differ = step("less", step("bitwise_xor", rest, y), zero)
            rounded_up = tirx.And(differ, tirx.Not(step("equal", rest, zero)))
            quotient = step("where", rounded_up, step("subtract", quotient, one), quotient)
            rest = step("where", rounded_up, step("add", rest, y), rest)
        return rest if function in ("fmod", "remainder") else quotient

    def _shifted(self, function: str, dtype: str, x: Expr, count: Expr) -> Expr:
        """The machine's own shift is undefined unless the count is less than the width."""
        zero, top = (self.number(n, dtype, lanes_of(x)) for n in (0, np.iinfo(dtype).bits - 1))
        fits = self.keep(tirx.And(tirx.LE(zero, count), tirx.LE(count, top)))
        count = self.keep(tirx.Select(fits, count, top))
        shifted = x << count if function == "left_shift" else x >> count
        keeps_sign = function == "right_shift" and dtype.startswith("int")
        return shifted if keeps_sign else tirx.Select(fits, shifted, zero)

    def _converted(self, x: Expr, given: str, dtype: str) -> Expr:
        if dtype == "bool":
            # Side by side, TVM would make these a `!=`, which it takes to be false of a NaN.
            is_zero = self.keep(tirx.EQ(x, self.number(0, given, lanes_of(x))))
            return self.keep(tirx.Not(is_zero))
        if "float" in given and "float" not in dtype:
            # By way of int32, -1.0 becomes 255 in uint8, as in NumPy.
            x = self.keep(self.truncated(x, dtype if Element(dtype).size >= 4 else "int32"))
        return self._rounded(cast(working_type(dtype), x), dtype)

    def _rounded(self, value: Expr, dtype: str) -> Expr:
        value = self.keep(value)
        if working_type(dtype) == dtype:
            return value
        if dtype != "bfloat16":
            return self.loaded(self.keep(self.stored(value, dtype)), dtype)
        # Rounding the low bits of a NaN could carry into its exponent, or leave an infinity.
        quiet = reinterpret("uint32", value) | uint32_like(_QUIET, value)
        bits = tirx.Select(tirx.isnan(value), quiet, rounded_to_high_half(value))
        return self.keep(reinterpret("float32", bits & uint32_like(_HIGH_HALF, value)))
