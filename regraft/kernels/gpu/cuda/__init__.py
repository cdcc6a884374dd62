"""NVIDIA's atomics and exact arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.operations import Reduction
from regraft.kernels.code import Expr
from regraft.kernels.elements import Element
from regraft.kernels.gpu.cuda.floats import with_ieee_floats
from regraft.kernels.gpu.cuda.ptx import C_TYPES, CONSTRAINTS, device_call, dtype_of, instruction
from regraft.kernels.gpu.device import Device

_PTX_FLOATS = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}

# For each float, the first architecture with an atomic add of so many lanes.
_ADD_LANES = {
    "float16": {70: 2, 90: 8},
    "bfloat16": {90: 8},
    "float32": {0: 1, 90: 4},
    "float64": {60: 1},
}
_MATCHES_SINCE = 70


@dataclass(frozen=True)
class Cuda(Device):
    architecture: int = 80

    vector_bytes = 16
    has_atomics = True

    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        """An explicit rounding mode keeps a product and a sum from fusing."""
        dtype = dtype_of(left)
        return instruction(f"{function[:3]}.rn.{_PTX_FLOATS[dtype]}", dtype, [left, right])

    def element(self, dtype: str) -> Element:
        return _Unfused(dtype) if dtype in ("float32", "bfloat16") else Element(dtype)

    def finish(self, kernel: tirx.Stmt, dtype: str) -> tirx.Stmt:
        return with_ieee_floats(kernel)

    def native_lanes(self, reduction: Reduction, dtype: str) -> int:
        if dtype in ("int32", "uint32", "int64", "uint64"):
            return int(reduction != "mul")
        offers = _ADD_LANES.get(dtype, {}).items() if reduction == "add" else ()
        return max((lanes for since, lanes in offers if since <= self.architecture), default=0)

    def reduce(
        self, reduction: Reduction, dtype: str, address: Expr, values: Sequence[Expr]
    ) -> Expr:
        if len(values) > 1:
            return _add_floats(dtype, address, values)
        if Element(dtype).size == 2:
            return _add_narrow_float(dtype, address, values[0])
        # CUDA has no sum of signed 64-bit integers, and the unsigned one is the same.
        kind = C_TYPES["uint64" if (reduction, dtype) == ("add", "int64") else dtype]
        body = f"atomic{reduction.title()}(({kind}*)p, ({kind})x0);"
        return device_call(f"atomic_{reduction}_{dtype}", "void", body, values, address)

    def peek(self, address: Expr, dtype: str) -> Expr:
        return device_call(
            f"peek_{dtype}", dtype, f"return *(volatile {C_TYPES[dtype]}*)p;", [], address
        )

    def is_first_in_warp(self, key: Expr) -> Expr:
        if self.architecture < _MATCHES_SINCE:
            return super().is_first_in_warp(key)
        body = "return __ffs(__match_any_sync(__activemask(), x0)) == threadIdx.x % 32 + 1;"
        return device_call(f"is_first_in_warp_{dtype_of(key)}", "bool", body, [key])

    def compare_and_swap(self, address: Expr, expected: Expr, desired: Expr) -> Expr:
        dtype = dtype_of(expected)
        body = f"return atomicCAS(({C_TYPES[dtype]}*)p, x0, x1);"
        return device_call(f"swap_{dtype}", dtype, body, [expected, desired], address)

    def fetch_max(self, address: Expr, value: Expr) -> Expr:
        return device_call(
            "fetch_max", "uint32", "return atomicMax((unsigned*)p, x0);", [value], address
        )


class _Unfused(Element):
    """A reduction's step, which the compiler does not fuse with the product that it adds."""

    def combine(self, reduction: Reduction, old: Expr, new: Expr) -> Expr:
        if reduction not in ("add", "mul"):
            return super().combine(reduction, old, new)
        operands = [self.widened(old), self.widened(new)]
        return self.narrowed(instruction(f"{reduction}.rn.f32", "float32", operands))


def _add_floats(dtype: str, address: Expr, values: Sequence[Expr]) -> Expr:
    """One `red` instruction on global memory. It takes 16-bit floats in pairs."""
    name, kind = f"atomic_add_{dtype}x{len(values)}", _PTX_FLOATS[dtype]
    is_narrow = Element(dtype).size == 2
    operands = [f'"{CONSTRAINTS[dtype_of(value)]}"(x{at})' for at, value in enumerate(values)]
    if is_narrow:
        kind += "x2"
        operands = [f'"r"(x{at} | (unsigned)x{at + 1} << 16)' for at in range(0, len(values), 2)]
    registers = ", ".join(f"%{at + 1}" for at in range(len(operands)))
    if len(operands) > 1:
        kind, registers = f"v{len(operands)}.{kind}", f"{{{registers}}}"
    body = (
        f'asm volatile("red.global.add{".noftz" if is_narrow else ""}.{kind} [%0], {registers};"'
        f' :: "l"(__cvta_generic_to_global(p)), {", ".join(operands)} : "memory");'
    )
    return device_call(name, "void", body, values, address)


def _add_narrow_float(dtype: str, address: Expr, value: Expr) -> Expr:
    """Adds one 16-bit float as a pair with -0.0. Alone, it would take a compare-and-swap loop."""
    body = (
        "size_t at = __cvta_generic_to_global(p);"
        " unsigned pair = at & 2 ? (unsigned)x0 << 16 | 0x8000u : 0x80000000u | x0;"
        f' asm volatile("red.global.add.noftz.{_PTX_FLOATS[dtype]}x2 [%0], %1;"'
        ' :: "l"(at & ~(size_t)3), "r"(pair) : "memory");'
    )
    return device_call(f"atomic_add_{dtype}x1", "void", body, [value], address)
