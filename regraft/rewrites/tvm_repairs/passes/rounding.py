"""Inside a kernel TVM keeps bfloat16 and 8-bit floats as float32, and so skips their rounding.

Once `x.astype("bfloat16").astype("float32")` is fused, it gives `x`. TVM also takes it that
integers never overflow, and so simplifies a fused `a * b % b` to 0.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import TensorLoad

from regraft.tvm_helpers.expressions import parts_of

PATTERN = "op_pattern"
"""The attribute by which TVM decides what to fuse a kernel with."""
OPAQUE = 8
_TAKES_ONLY_PRODUCERS = 3
_WIDENED = ("bfloat16", "float8", "float6", "float4")


def with_rounding_kept(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, in which a kernel that rounds or wraps round is not fused with its consumers."""
    mod = mod.clone()
    for name, kernel in mod.functions_items():
        if is_fusable(kernel) and _rounds(kernel):
            pattern = (
                _TAKES_ONLY_PRODUCERS if kernel.attrs[PATTERN] <= _TAKES_ONLY_PRODUCERS else OPAQUE
            )
            mod[name] = kernel.with_attr(PATTERN, pattern)
    return mod


def is_fusable(function: tvm.ir.BaseFunc) -> bool:
    return isinstance(function, tirx.PrimFunc) and function.attrs.get(PATTERN, OPAQUE) != OPAQUE


def _rounds(kernel: tirx.PrimFunc) -> bool:
    stores: list[tirx.BufferStore] = []
    tvm_ffi.structural_walk(kernel.body, (tirx.BufferStore, stores.append))
    computed = (each.value for each in stores if not isinstance(each.value, TensorLoad))
    return any(
        str(each.ty.dtype).partition("_")[0] in _WIDENED or _may_overflow(each) for each in computed
    )


def _may_overflow(value: tirx.Expr) -> bool:
    is_arithmetic = isinstance(value, tirx.Add | tirx.Sub | tirx.Mul)
    return is_arithmetic and "int" in str(value.ty.dtype) and bool(parts_of(value, TensorLoad))
