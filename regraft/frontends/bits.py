"""Bit casts, and the casts of 8-bit floats, which TVM gets wrong."""

from functools import partial

import ml_dtypes
import numpy as np
import tvm
from tvm import relax, te, tirx

from regraft import ops
from regraft.frontends.builder import Builder, Expr, constant, dtype_of, is_float8
from regraft.frontends.errors import ModelError
from regraft.indexing.access import Access, Tensor, loops_over
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import Apply
from regraft.rewrites.tvm_repairs.passes.rounding import OPAQUE, PATTERN

_SIGN = 0x80
_FLOAT32 = np.finfo("float32")


def width_of(dtype: str) -> int:
    return 8 * np.dtype(dtype).itemsize


def bitcast(b: Builder, x: Expr, dtype: str) -> Expr:
    """The same bits as another type of the same width. Relax has no operator for it."""

    def reinterpreted(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *at: tirx.reinterpret(dtype, x[at]))

    if dtype_of(x) == dtype:
        return x
    if width_of(dtype_of(x)) != width_of(dtype):
        raise ModelError(f"{dtype_of(x)} and {dtype} differ in width")
    if isinstance(x, tvm.ir.GenericConst):
        return constant(x.value.numpy().view(dtype), dtype)
    if "float" not in dtype and "float" not in dtype_of(x):
        return b.emit(relax.op.astype(x, dtype))
    if width_of(dtype) >= 32:  # A body holds a narrower float as a float32.
        return b.emit_loops("bitcast", partial(_viewed, dtype), x)
    # Between fused operators TVM holds these as float32, which has different bits.
    is_widened = any(each == "bfloat16" or is_float8(each) for each in (dtype, dtype_of(x)))
    attributes = {PATTERN: OPAQUE} if is_widened else None
    return b.bb.emit_te(reinterpreted, x, primfunc_name_hint="bitcast", primfunc_attrs=attributes)


def _viewed(dtype: str, x: Tensor) -> Gather:
    loops = loops_over(x.shape)
    return Gather(x.shape, loops, Apply("bitcast", (Access.at(x, loops),), dtype))


def from_float8(b: Builder, x: Expr) -> Expr:
    """Casts to float32 through a table of the 256 values."""
    values = np.arange(256, dtype="uint8").view(dtype_of(x))
    codes = b.emit(relax.op.astype(bitcast(b, x, "uint8"), "int64"))
    return b.emit(ops.take(constant(values, "float32"), codes, 0))


def to_float8(b: Builder, x: Expr, dtype: str) -> Expr:
    """Casts from float32, rounding ties to even. An overflow gives infinity, or else NaN."""
    info = ml_dtypes.finfo(dtype)
    if not info.nmant:
        raise ModelError(f"a cast to {dtype} is not supported")
    largest, overflow, nan, minus_zero = (
        int(np.float32(value).astype(dtype).view("uint8"))
        for value in (info.max, np.inf, np.nan, -0.0)
    )
    bits = bitcast(b, x, "int32")
    code = _magnitude_code(b, x, bits, info.nmant, info.minexp)
    code = relax.op.where(code > _int(largest), _int(overflow), code)
    code = b.emit(relax.op.where(relax.op.isnan(x), _int(nan), code))
    is_negative = bits < _int(0)
    if not minus_zero:
        is_negative = relax.op.logical_and(is_negative, code > _int(0))
    code = relax.op.where(is_negative, relax.op.bitwise_or(code, _int(_SIGN)), code)
    return bitcast(b, b.emit(relax.op.astype(code, "uint8")), dtype)


def _magnitude_code(b: Builder, x: Expr, bits: Expr, digits: int, least_exponent: int) -> Expr:
    """The bits of `abs(x)` in a float with this many digits, whose exponent has no upper limit."""
    dropped = _FLOAT32.nmant - digits
    # Without the payload of a NaN, rounding up cannot overflow.
    infinity = int(np.float32(np.inf).view("int32"))
    magnitude = b.emit(
        relax.op.minimum(relax.op.bitwise_and(bits, _int(2**31 - 1)), _int(infinity))
    )
    is_odd = relax.op.bitwise_and(relax.op.right_shift(magnitude, _int(dropped)), _int(1))
    rounded = relax.op.right_shift(magnitude + _int(2 ** (dropped - 1) - 1) + is_odd, _int(dropped))
    normal = rounded - _int((least_exponent - _FLOAT32.minexp) << digits)
    steps = relax.op.round(relax.op.abs(x) * constant(2.0 ** (digits - least_exponent), "float32"))
    is_subnormal = relax.op.abs(x) < constant(2.0**least_exponent, "float32")
    return b.emit(relax.op.where(is_subnormal, relax.op.astype(steps, "int32"), normal))


def _int(value: int) -> Expr:
    return constant(value, "int32")
