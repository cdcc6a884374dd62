"""Exact quotients and remainders, by way of a division of wider floats.

A quotient that is no whole number lies at least 1 / y from one. While x fits into the mantissa,
that is more than the division's rounding, so truncating gives the exact answer.
"""

import math

import numpy as np

from regraft.kernels.cpu.elementary.registers import Register, from_library, patched
from regraft.kernels.cpu.support import instruction

_LARGEST_DIVIDEND = 2.0**52
# The product of such a quotient with a float32 is exact in float64.
_LARGEST_QUOTIENT = 2.0**28


def quotient(x: Register, y: Register) -> Register:
    """Of integers, rounded towards zero. It must not overflow, and `y` must not be zero."""

    def lane_by_lane() -> Register:
        name = "udiv" if x.dtype.startswith("u") else "sdiv"
        return x.step(lambda *pair: instruction(name, *pair), x, y)

    if x.lanes == 1:
        return lane_by_lane()
    bits = np.iinfo(x.dtype).bits
    dividend, divisor = (each.astype("float64" if bits > 16 else "float32") for each in (x, y))
    if bits < 64:
        return (dividend / divisor).astype(x.dtype)
    is_large = abs(dividend) > _LARGEST_DIVIDEND
    return patched((dividend / divisor).unless(is_large, 0).astype(x.dtype), is_large, lane_by_lane)


def fmod(x: Register, y: Register) -> Register:
    """Of float32."""
    dividend, divisor = x.astype("float64"), y.astype("float64")
    times = (dividend / divisor).trunc()
    value = (dividend - times * divisor).astype(x.dtype).with_sign_of(x)
    is_easy = (abs(times) < _LARGEST_QUOTIENT) & (abs(y) < math.inf)
    return patched(value, ~is_easy, lambda: from_library("fmod", x, y))
