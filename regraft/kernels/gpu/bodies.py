"""The arithmetic with which one thread of a GPU computes a body."""

from dataclasses import dataclass

from tvm import tirx

from regraft.kernels.arithmetic import Arithmetic
from regraft.kernels.code import Expr
from regraft.kernels.elements import Element
from regraft.kernels.gpu.device import Device


@dataclass(frozen=True)
class DeviceArithmetic(Arithmetic):
    device: Device

    def element(self, dtype: str) -> Element:
        return self.device.element(dtype)

    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        return self.device.exactly(function, left, right)

    def wrapping(self, function: str, left: Expr, right: Expr) -> Expr:
        x, y = left.astype("int64"), right.astype("int64")
        terms = {"add": [[x], [y]], "subtract": [[x], [y, tirx.const(-1, "int64")]]}
        return self.keep(self.device.wrapping_sum(terms.get(function, [[x, y]]))).astype(left.ty)

    def elementary(self, function: str, *operands: Expr) -> Expr:
        """The device's own `exp`, `tanh` and so on, as in TVM's kernels."""
        if function == "expm1":  # TIR has no intrinsic for it.
            return tirx.call_pure_extern(operands[0].ty, function, *operands)
        return getattr(tirx, function)(*operands)
