"""Signed integers that sort as the elements of any type do, on scalars and on vectors."""

import numpy as np
from tvm import tirx

from regraft.kernels.arithmetic import Arithmetic
from regraft.kernels.code import Expr
from regraft.kernels.elements import Element, cast, lanes_of, reinterpret


def key_type(dtype: str) -> str:
    return "int64" if Element(dtype).size == 8 else "int32"


def sort_key(arithmetic: Arithmetic, value: Expr, dtype: str, descending: bool) -> Expr:
    """A key that is smaller for what comes earlier. `value` is a step of a body, of `dtype`."""
    key = arithmetic.keep(_ascending(arithmetic, value, dtype))
    return arithmetic.keep(tirx.bitwise_not(key)) if descending else key


def _ascending(arithmetic: Arithmetic, value: Expr, dtype: str) -> Expr:
    integer, lanes = key_type(dtype), lanes_of(value)
    limits = np.iinfo(integer)
    if dtype == f"u{integer}":
        sign = arithmetic.number(limits.min, integer, lanes)
        return arithmetic.keep(reinterpret(integer, value)) ^ sign
    if "float" not in dtype:
        return cast(integer, value)
    # A float is a sign and a magnitude. Negating the magnitude makes -0.0 equal to 0.0.
    zero, highest = (arithmetic.number(each, integer, lanes) for each in (0, limits.max))
    bits = arithmetic.keep(reinterpret(integer, value))
    signed = tirx.Select(tirx.LT(bits, zero), tirx.Sub(zero, bits & highest), bits)
    return tirx.Select(tirx.isnan(value), highest, signed)
