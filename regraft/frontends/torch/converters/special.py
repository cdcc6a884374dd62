"""Converters for functions of floats that Relax lacks, in terms of those that it has."""

import functools
import math

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebpts1
from tvm import relax

from regraft.frontends import arithmetic, arrays
from regraft.frontends.arithmetic import apply
from regraft.frontends.bits import bitcast, width_of
from regraft.frontends.builder import Builder, Expr, constant, dtype_of, is_float
from regraft.frontends.torch.converters.elementwise import promoted
from regraft.frontends.torch.registry import Node, converts

# `(x - _MIDDLE) / (x + _MIDDLE)` maps the positive numbers to the interval that is interpolated.
_MIDDLE = 4
_DEGREES = {"float32": 11, "float64": 26}
# The exponential of its square overflows in every type.
_HUGE = 32


def _like(x: Expr, number: float) -> Expr:
    return constant(number, dtype_of(x))


@converts("exp2")
def exp2(b: Builder, node: Node, x: Expr) -> Expr:
    return relax.op.power(*promoted(b, node, 2, x))


@converts("fmax", "fmin")
def extreme_of_numbers(b: Builder, node: Node, x: Expr, y: Expr) -> Expr:
    """The maximum or minimum, which is NaN only if both operands are."""
    x, y = arrays.agree(b, promoted(b, node, x, y))
    is_max = "fmax" in str(node.target)
    if not is_float(dtype_of(x)):
        return (arithmetic.maximum if is_max else arithmetic.minimum)(x, y)
    return relax.op.where(relax.op.logical_or(y > x if is_max else y < x, relax.op.isnan(x)), y, x)


@converts("hypot")
def hypot(b: Builder, node: Node, x: Expr, y: Expr) -> Expr:
    """Scales by a power of two, so that no square overflows or vanishes. Infinity beats NaN."""
    x, y = (b.emit(relax.op.abs(each)) for each in promoted(b, node, x, y))
    larger, exponent = apply(b, relax.op.maximum, x, y), np.finfo(dtype_of(x)).maxexp
    limit, factor = (2.0 ** int(share * exponent) for share in (0.4, 0.7))
    scale = relax.op.where(larger < _like(x, 1 / limit), _like(x, factor), _like(x, 1))
    scale = b.emit(relax.op.where(larger > _like(x, limit), _like(x, 1 / factor), scale))
    first, second = (relax.op.square(apply(b, relax.op.multiply, each, scale)) for each in (x, y))
    is_infinite = apply(b, relax.op.logical_or, *(b.emit(relax.op.isinf(each)) for each in (x, y)))
    return relax.op.where(is_infinite, _like(x, math.inf), relax.op.sqrt(first + second) / scale)


def _bits(b: Builder, x: Expr) -> Expr:
    return bitcast(b, x, f"int{width_of(dtype_of(x))}")


@converts("signbit")
def signbit(b: Builder, node: Node, x: Expr) -> Expr:
    bits = _bits(b, x if dtype_of(x) == "float64" else arrays.cast(b, x, "float32"))
    return bits < _like(bits, 0)


@converts("copysign")
def copysign(b: Builder, node: Node, x: Expr, y: Expr) -> Expr:
    x, y = promoted(b, node, x, y)
    own, other = _bits(b, x), _bits(b, y)
    limits = np.iinfo(dtype_of(own))
    magnitude = b.emit(relax.op.bitwise_and(own, _like(own, limits.max)))
    sign = b.emit(relax.op.bitwise_and(other, _like(own, limits.min)))
    return bitcast(b, apply(b, relax.op.bitwise_or, magnitude, sign), dtype_of(x))


@converts("angle")
def angle(b: Builder, node: Node, x: Expr) -> Expr:
    """The argument of a real number: pi if it is negative."""
    [x] = promoted(b, node, x)
    of_number = relax.op.where(x < _like(x, 0), _like(x, math.pi), _like(x, 0))
    return relax.op.where(relax.op.isnan(x), x, of_number)


@converts("erfc")
def erfc(b: Builder, node: Node, x: Expr) -> Expr:
    """Computes the tail directly. `1 - erf(x)` has no correct digit left beyond 4."""
    [x] = promoted(b, node, x)
    distance = b.emit(relax.op.abs(x))
    tail = b.emit(_positive_erfcx(b, distance) * _exp_of_square(b, distance, -1))
    return relax.op.where(x < _like(x, 0), _like(x, 2) - tail, tail)


@converts("special_erfcx")
def erfcx(b: Builder, node: Node, x: Expr) -> Expr:
    """`exp(x * x) * erfc(x)`, by which PyTorch defines `log_ndtr`."""
    [x] = promoted(b, node, x)
    distance = b.emit(relax.op.abs(x))
    tail = _positive_erfcx(b, distance)
    return relax.op.where(
        x < _like(x, 0), _like(x, 2) * _exp_of_square(b, distance, 1) - tail, tail
    )


def _exp_of_square(b: Builder, x: Expr, sign: int) -> Expr:
    """`exp(sign * x * x)` for `x >= 0`, in two parts, as a rounded square would cost digits."""
    x = b.emit(relax.op.minimum(x, _like(x, _HUGE)))
    head = b.emit(relax.op.floor(x * _like(x, 16)) * _like(x, 1 / 16))  # Its square is exact.
    parts = head * head, (x - head) * (x + head)
    first, second = (relax.op.exp(each if sign > 0 else -each) for each in parts)
    return b.emit(first * second)


def _positive_erfcx(b: Builder, x: Expr) -> Expr:
    """`erfcx(x)` for `x >= 0`, as `1 / (1 + x * slope)`. The slope lies between 1.1 and 1.8."""
    at = b.emit(_like(x, 1) - _like(x, 2 * _MIDDLE) / (x + _like(x, _MIDDLE)))
    slope, *others = (_like(x, each) for each in _slope_coefficients(_DEGREES[dtype_of(x)]))
    for coefficient in others:
        slope = b.emit(slope * at + coefficient)
    inverse = b.emit(_like(x, 1) / slope)  # The product with `x` could overflow.
    return b.emit(inverse / (inverse + x))


@functools.cache
def _slope_coefficients(degree: int) -> list[float]:
    """The polynomial that interpolates the slope at Chebyshev's points, highest power first."""
    at = chebpts1(degree + 1)
    x = _MIDDLE * (1 + at) / (1 - at)
    slopes = (1 / torch.special.erfcx(torch.from_numpy(x)).numpy() - 1) / x
    return list(np.linalg.solve(np.vander(at), slopes))
