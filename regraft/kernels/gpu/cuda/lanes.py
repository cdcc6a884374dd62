"""Keeps from TVM's CUDA generator the vectors that it cannot write.

Its schedules vectorise whatever has been fused into a load or a store. For a vector of bools, or a
choice between two vectors, the source that it then writes does not compile.
"""

import tvm_ffi
from tvm import ir, tirx

from regraft.kernels.code import Expr
from regraft.kernels.gpu.cuda.ptx import dtype_of
from regraft.kernels.gpu.passes.threads import found_in


def with_simple_vectors(body: tirx.Stmt) -> tirx.Stmt:
    """`body`, in which a vector is only moved, padded, or a sum or a product of floats."""
    return tvm_ffi.structural_map(body, (tirx.For, _unrolled_unless_simple))


def _unrolled_unless_simple(loop: tirx.For) -> tirx.For:
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    if all(_is_simple(each.value) for each in found_in(loop.body, tirx.BufferStore)):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def _is_simple(value: Expr) -> bool:
    if isinstance(value, ir.TensorLoad | tirx.FloatImm | tirx.IntImm):
        return dtype_of(value) != "bool"
    if isinstance(value, ir.Call):
        is_padding = getattr(value.op, "name", "").endswith("if_then_else")
        return is_padding and all(map(_is_simple, value.args[1:]))
    if not isinstance(value, tirx.Cast | tirx.Add | tirx.Mul):
        return False
    operands = [value.value] if isinstance(value, tirx.Cast) else [value.a, value.b]
    is_float = all(dtype_of(each) in ("float16", "float32") for each in (value, *operands))
    return is_float and all(map(_is_simple, operands))
