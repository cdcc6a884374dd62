"""The hyperbolic functions and their inverses, in forms that do not cancel near zero."""

import math

from regraft.kernels.cpu.elementary.exponential import (
    LARGEST_EXPONENT,
    bounded_expm1,
    exp,
    log1p,
    moderate_exp,
)
from regraft.kernels.cpu.elementary.registers import Register, from_library, patched, polynomial

# A minimax fit of tanh(x) / x in x**2, for a float32 with |x| <= 0.625
_TANH = (-0.005717037, 0.020650579, -0.053743497, 0.13331491, -0.33333284, 1)
# Beyond this, a float32's square may overflow.
_LARGEST_ROOT = 2.0**60


def sinh(x: Register) -> Register:
    size = abs(x)
    grown = bounded_expm1(size)
    value = ((grown + grown / (grown + 1)) * 0.5).with_sign_of(x)
    return patched(value, size > LARGEST_EXPONENT, lambda: from_library("sinh", x))


def cosh(x: Register) -> Register:
    size = abs(x)
    grown = exp(size)
    value = grown.fma(0.5, 0.5 / grown)
    return patched(value, size > LARGEST_EXPONENT, lambda: from_library("cosh", x))


def tanh(x: Register) -> Register:
    size = abs(x)
    if x.is_double:
        grown = bounded_expm1(size + size)
        return (grown / (grown + 2)).unless(size > 20, 1).with_sign_of(x)
    twice = size + size
    large = (1 - 2 / (moderate_exp(twice.unless(twice > 40, 40)) + 1)).with_sign_of(x)
    return large.where(size > 0.625, x * polynomial(_TANH, x * x))


def asinh(x: Register) -> Register:
    size, square = abs(x), x * x
    value = log1p(size + square / ((square + 1).sqrt() + 1)).with_sign_of(x)
    return patched(value, size > _LARGEST_ROOT, lambda: from_library("asinh", x))


def acosh(x: Register) -> Register:
    above = x - 1
    value = log1p(above + (above * (x + 1)).sqrt()).unless(x < 1, math.nan)
    return patched(value, x > _LARGEST_ROOT, lambda: from_library("acosh", x))


def atanh(x: Register) -> Register:
    size = abs(x)
    value = (log1p((size + size) / (1 - size)) * 0.5).with_sign_of(x)
    return value.unless(size > 1, math.nan)
