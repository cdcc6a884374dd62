"""OpenCL's atomics, and float16 arithmetic on devices that can only load and store it."""

from collections.abc import Sequence

from tvm import ir, tirx

from regraft.indexing.operations import Reduction
from regraft.indexing.reference import ELEMENTARY
from regraft.kernels.code import Expr
from regraft.kernels.elements import Element
from regraft.kernels.gpu.device import Device

_NO_FUSED_PRODUCTS = "#pragma OPENCL FP_CONTRACT OFF\n"
# TVM calls these by the names that C gives them for a float. In OpenCL, they are overloaded.
_FUNCTIONS = "".join(f"#define {name}f {name}\n" for name in ELEMENTARY)
_WIDE_ATOMICS = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
_HALVES = """\
#ifndef regraft_widen
static inline float regraft_widen(ushort bits) { return vload_half(0, (const half*)&bits); }
static inline ushort regraft_narrow(float x) {
  ushort y; vstore_half_rte(x, 0, (half*)&y); return y;
}
#define regraft_widen regraft_widen
#endif
"""


class OpenCl(Device):
    vector_bytes = 16
    has_atomics = True

    def element(self, dtype: str) -> Element:
        return _StoredHalf(dtype) if dtype == "float16" else Element(dtype)

    def finish(self, kernel: tirx.Stmt, dtype: str) -> tirx.Stmt:
        text = (
            _NO_FUSED_PRODUCTS
            + _FUNCTIONS
            + _HALVES
            + (_WIDE_ATOMICS if Element(dtype).size == 8 else "")
        )
        return tirx.AttrStmt(0, "pragma_import_c", ir.StringImm(text), kernel)

    def native_lanes(self, reduction: Reduction, dtype: str) -> int:
        return int(dtype in ("int32", "uint32") and reduction != "mul")

    def reduce(
        self, reduction: Reduction, dtype: str, address: Expr, values: Sequence[Expr]
    ) -> Expr:
        return tirx.call_extern(dtype, f"atomic_{reduction}", address, *values)

    def compare_and_swap(self, address: Expr, expected: Expr, desired: Expr) -> Expr:
        name = "atom_cmpxchg" if expected.ty.dtype.bits == 64 else "atomic_cmpxchg"
        return tirx.call_extern(expected.ty, name, address, expected, desired)

    def fetch_max(self, address: Expr, value: Expr) -> Expr:
        return tirx.call_extern("uint32", "atomic_max", address, value)


class _StoredHalf(Element):
    def widened(self, value: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "regraft_widen", value)

    def narrowed(self, number: Expr) -> Expr:
        return tirx.call_pure_extern("uint16", "regraft_narrow", number)
