"""Vectors with Python's operators, so that a function can be written as its formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from tvm import tirx

from regraft.kernels.arithmetic import Arithmetic
from regraft.kernels.code import Expr, first_lanes
from regraft.kernels.elements import cast, lanes_of, reinterpret, splat

Operand: TypeAlias = "Register | float"


@dataclass(frozen=True, eq=False)
class Register:
    """A vector or a scalar that has been computed. Each operator emits one step."""

    steps: Arithmetic
    value: Expr

    @property
    def dtype(self) -> str:
        return str(self.value.ty.dtype.with_lanes(1))

    @property
    def lanes(self) -> int:
        return lanes_of(self.value)

    @property
    def is_double(self) -> bool:
        return self.dtype == "float64"

    def like(self, x: Operand) -> Expr:
        """`x` as an expression. A number takes this register's type."""
        if isinstance(x, Register):
            return x.value
        if math.isfinite(x):
            return splat(tirx.const(x, self.dtype), self.lanes)
        return self.steps.number(x, self.dtype, self.lanes)

    def step(self, operator: Callable[..., Expr], *operands: Operand) -> Register:
        return Register(self.steps, self.steps.keep(operator(*map(self.like, operands))))

    def __add__(self, other: Operand) -> Register:
        return self.step(tirx.Add, self, other)

    def __sub__(self, other: Operand) -> Register:
        return self.step(tirx.Sub, self, other)

    def __rsub__(self, other: float) -> Register:
        return self.step(tirx.Sub, other, self)

    def __mul__(self, other: Operand) -> Register:
        return self.step(lambda x, y: self.steps.exactly("multiply", x, y), self, other)

    def __truediv__(self, other: Operand) -> Register:
        return self.step(tirx.Div, self, other)

    def __rtruediv__(self, other: float) -> Register:
        return self.step(tirx.Div, other, self)

    def __neg__(self) -> Register:
        return self * -1

    def __abs__(self) -> Register:
        return self.step(tirx.abs, self)

    def __lt__(self, other: Operand) -> Register:
        return self.step(tirx.LT, self, other)

    def __gt__(self, other: Operand) -> Register:
        return self.step(tirx.LT, other, self)

    def __lshift__(self, count: int) -> Register:
        return self.step(tirx.shift_left, self, count)

    def __rshift__(self, count: int) -> Register:
        return self.step(tirx.shift_right, self, count)

    def __and__(self, other: Operand) -> Register:
        return self.step(tirx.And if self.dtype == "bool" else tirx.bitwise_and, self, other)

    def __or__(self, other: Operand) -> Register:
        return self.step(tirx.Or if self.dtype == "bool" else tirx.bitwise_or, self, other)

    def __invert__(self) -> Register:
        return self.step(tirx.Not, self)

    def equals(self, other: Operand) -> Register:
        return self.step(tirx.EQ, self, other)

    def where(self, condition: Register, otherwise: Operand) -> Register:
        """This where `condition` holds, and `otherwise` in the other lanes."""
        return self.step(tirx.Select, condition, self, otherwise)

    def unless(self, condition: Register, then: Operand) -> Register:
        return self.step(tirx.Select, condition, then, self)

    def astype(self, dtype: str) -> Register:
        return self if dtype == self.dtype else self.step(lambda x: cast(dtype, x), self)

    def view(self, dtype: str) -> Register:
        return self.step(lambda x: reinterpret(dtype, x), self)

    def bits(self) -> Register:
        return self.view(self.dtype.replace("float", "int"))

    def sqrt(self) -> Register:
        return self.step(tirx.sqrt, self)

    def trunc(self) -> Register:
        return self.step(tirx.trunc, self)

    def fma(self, factor: Operand, addend: Operand) -> Register:
        """`self * factor + addend`, with one rounding if the CPU has an instruction for that."""
        return self._intrinsic("llvm.fmuladd", factor, addend)

    def with_sign_of(self, other: Register) -> Register:
        return self._intrinsic("llvm.copysign", other)

    def _intrinsic(self, name: str, *others: Operand) -> Register:
        return self.step(
            lambda *operands: tirx.call_llvm_pure_intrin(self.value.ty, name, *operands),
            self,
            *others,
        )

    def any(self) -> Expr:
        """Whether some lane of these bools is set."""
        if self.lanes == 1:
            return self.value
        return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", self.value)


def polynomial(coefficients: Sequence[float], x: Register) -> Register:
    """By Horner's rule. The highest power comes first."""
    value = x.fma(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        value = value.fma(x, coefficient)
    return value


def series(x: Register, term: Callable[[int], float], single: int, double: int) -> Register:
    """The sum of `term(k) * x**k`, with this many terms in each precision."""
    return polynomial([term(k) for k in reversed(range(double if x.is_double else single))], x)


def nearest(x: Register, scale: float) -> tuple[Register, Register]:
    """`x * scale` rounded to a whole number: as a float, and in the low bits of an integer."""
    rounder = 1.5 * 2 ** int(np.finfo(x.dtype).nmant)
    shifted = x.fma(scale, rounder)
    return shifted - rounder, shifted.bits()


def from_library(function: str, *operands: Register) -> Register:
    """The C library's `function`, called for each lane."""
    code, first = operands[0].steps.code, operands[0]
    name = ("pow" if function == "power" else function) + "f" * (not first.is_double)
    arrays = [code.array_of("operand", each.value) for each in operands]
    with code.loop("lane", first.lanes) as at:
        code.store(
            arrays[0], at, tirx.call_pure_extern(first.dtype, name, *(x[at] for x in arrays))
        )
    return first.step(lambda: tirx.BufferLoad(arrays[0], [first_lanes(first.lanes)]))


def patched(value: Register, is_hard: Register, slow: Callable[[], Register]) -> Register:
    """`value`, with the result of `slow` in the lanes that are hard. It runs only if one is."""
    code, lanes = value.steps.code, first_lanes(value.lanes)
    result = code.array_of("result", value.value)
    with code.when(is_hard.any()):
        code.store(result, lanes, value.unless(is_hard, slow()).value)
    return value.step(lambda: tirx.BufferLoad(result, [lanes]))
