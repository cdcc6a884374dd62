"""Arithmetic on elements, bit for bit as in NumPy, on scalars and on vectors.

Kernels hold a bool, and any float narrower than 32 bits, as an unsigned integer. Moving one then
needs no support from the target, and TVM cannot skip a rounding by keeping it in float32.
"""

from dataclasses import dataclass

from tvm import DataType, tirx

from regraft.indexing.operations import Reduction
from regraft.kernels.code import Expr


def with_lanes(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def splat(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def cast(dtype: str, value: Expr) -> Expr:
    return tirx.Cast(with_lanes(dtype, lanes_of(value)), value)


def reinterpret(dtype: str, value: Expr) -> Expr:
    return tirx.reinterpret(with_lanes(dtype, lanes_of(value)), value)


@dataclass(frozen=True)
class Element:
    """The type of a tensor's elements. Every method takes and returns values of `storage`."""

    dtype: str

    @property
    def size(self) -> int:
        """In bytes."""
        return (int(DataType(self.dtype).bits) + 7) // 8

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def bits(self) -> str:
        """The unsigned integer type of the same size."""
        return f"uint{8 * self.size}"

    @property
    def storage(self) -> str:
        is_narrow_float = self.is_float and self.size < 4
        return self.bits if is_narrow_float or self.dtype == "bool" else self.dtype

    def zero(self, lanes: int = 1) -> Expr:
        zero = tirx.const(0, self.storage)
        if "float" in self.storage:
            # TVM would fold a literal out of `-0.0 + 0.0` and `nan * 0.0`.
            zero = tirx.call_intrin(self.storage, "tirx.fabs", zero)
        return splat(zero, lanes)

    def combine(self, reduction: Reduction, old: Expr, new: Expr) -> Expr:
        """What an element that holds `old` becomes."""
        if reduction == "update":
            return new
        if self.dtype == "bool":
            return old | new if reduction in ("add", "max") else old & new
        if reduction in ("min", "max"):
            return self._extreme(reduction, old, new)
        operator = tirx.Add if reduction == "add" else tirx.Mul
        return self.narrowed(operator(self.widened(old), self.widened(new)))

    def _extreme(self, reduction: Reduction, old: Expr, new: Expr) -> Expr:
        if not self.is_float:
            return tirx.Min(old, new) if reduction == "min" else tirx.Max(old, new)
        low, high = (old, new) if reduction == "min" else (new, old)
        # Between 0.0 and -0.0, NumPy keeps the old value only in float16.
        beats = tirx.LE if self.dtype == "float16" else tirx.LT
        keeps = beats(self.widened(low), self.widened(high))
        return tirx.Select(tirx.Or(keeps, tirx.isnan(self.widened(old))), old, new)

    def widened(self, value: Expr) -> Expr:
        """`value` as a number to compute with: a narrow float becomes a float32."""
        if self.storage == self.dtype:
            return value
        if self.dtype == "bfloat16":
            return reinterpret("float32", cast("uint32", value) << uint32_like(16, value))
        return cast("float32", reinterpret(self.dtype, value))

    def narrowed(self, number: Expr) -> Expr:
        """The inverse of `widened`, rounding to the nearest and on a tie to even."""
        if self.storage == self.dtype:
            return number
        if self.dtype != "bfloat16":
            return reinterpret(self.storage, cast(self.dtype, number))
        # A NaN computed from bfloat16 values has no low bits, so nothing carries out of it.
        return cast("uint16", rounded_to_high_half(number) >> uint32_like(16, number))


def rounded_to_high_half(number: Expr) -> Expr:
    """The bits of a float32, of which the upper 16 are the nearest bfloat16."""
    bits = reinterpret("uint32", number)
    is_odd = (bits >> uint32_like(16, number)) & uint32_like(1, number)
    return bits + uint32_like(0x7FFF, number) + is_odd


def uint32_like(number: int, like: Expr) -> Expr:
    return splat(tirx.const(number, "uint32"), lanes_of(like))
