"""The steps of a body on a CPU, where TIR does not say them exactly."""

from functools import partial

from tvm import tirx

from regraft.kernels.arithmetic import OPERATORS, Arithmetic
from regraft.kernels.code import Expr
from regraft.kernels.cpu.elementary import VECTORISED, division
from regraft.kernels.cpu.elementary.registers import Register, from_library
from regraft.kernels.cpu.support import instruction

_IN_LLVM = {"add": "add", "subtract": "sub", "multiply": "mul"}


class Instructions(Arithmetic):
    def truncated(self, value: Expr, dtype: str) -> Expr:
        """To LLVM, `int(nan)` may have another value each time that it is used."""
        return instruction("freeze", super().truncated(value, dtype))

    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        """LLVM would fuse a plain product with the addition after it, and change the last bit."""
        value = OPERATORS[function](left, right)
        if function != "multiply":
            return value
        return tirx.call_llvm_pure_intrin(left.ty, "llvm.arithmetic.fence", value)

    def wrapping(self, function: str, left: Expr, right: Expr) -> Expr:
        return instruction(_IN_LLVM[function], left, right)

    def multiply_add(self, left: Expr, right: Expr, addend: Expr) -> Expr:
        """With one rounding, if the CPU has an instruction for that."""
        if "float" in str(left.ty.dtype):
            return tirx.call_llvm_pure_intrin(left.ty, "llvm.fmuladd", left, right, addend)
        return self.wrapping("add", self.wrapping("multiply", left, right), addend)

    def elementary(self, function: str, *operands: Expr) -> Expr:
        registers = [Register(self, each) for each in operands]
        vectorised = VECTORISED[registers[0].dtype].get(function)
        return (vectorised or partial(from_library, function))(*registers).value

    def quotient(self, left: Expr, right: Expr) -> Expr:
        return division.quotient(Register(self, left), Register(self, right)).value
