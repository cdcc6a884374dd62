"""The circular functions and their inverses."""

import math

from regraft.kernels.cpu.elementary.registers import (
    Register,
    from_library,
    nearest,
    patched,
    series,
)

# The sum of these is pi / 2. All but the last have 33 bits, so that a count of quarter turns
# below `_FAR` multiplies them exactly.
_QUARTER_TURN = (
    1.5707963267341256,
    6.077100506303966e-11,
    2.0222662487111665e-21,
    8.4784276603689e-32,
)
_FAR = 2.0**20
_SUM_OVERFLOWS = 2.0**126


def _reduced(x: Register) -> tuple[Register, Register]:
    """The integer n, right in its low bits, and the small r for which x is n * pi / 2 + r."""
    rest = x.astype("float64")
    turns, low_bits = nearest(rest, 2 / math.pi)
    first, *others = _QUARTER_TURN
    for part in _QUARTER_TURN if x.is_double else (first, sum(others)):
        rest = turns.fma(-part, rest)
    return low_bits.astype(x.dtype.replace("float", "int")), rest.astype(x.dtype)


def _sine_and_cosine(r: Register) -> tuple[Register, Register]:
    """For |r| <= pi / 4."""
    square = r * r
    odd = series(square, lambda k: -((-1) ** k) / math.factorial(2 * k + 3), 4, 8)
    even = series(square, lambda k: (-1) ** k / math.factorial(2 * k), 6, 9)
    return (r * square).fma(odd, r).with_sign_of(r), even


def _sine(turns: Register, r: Register) -> Register:
    """sin(turns * pi / 2 + r)"""
    sine, cosine = _sine_and_cosine(r)
    value = sine.where((turns & 1).equals(0), cosine)
    return value.where((turns & 2).equals(0), -value)


def _unless_far(value: Register, function: str, x: Register) -> Register:
    return patched(value, abs(x) > _FAR, lambda: from_library(function, x))


def sin(x: Register) -> Register:
    return _unless_far(_sine(*_reduced(x)), "sin", x)


def cos(x: Register) -> Register:
    turns, r = _reduced(x)
    return _unless_far(_sine((turns & 3) + 1, r), "cos", x)


def tan(x: Register) -> Register:
    turns, r = _reduced(x)
    (sine, cosine), is_even = _sine_and_cosine(r), (turns & 1).equals(0)
    return _unless_far(sine.where(is_even, -cosine) / cosine.where(is_even, sine), "tan", x)


def _angle(y: Register, x: Register) -> Register:
    """atan(y / x), where neither is negative and their sum does not overflow."""
    is_steep = y > x
    low, high = y.unless(is_steep, x), x.unless(is_steep, y)
    # Above pi / 8, the angle is measured from the diagonal.
    is_wide = low > high * math.tan(math.pi / 8)
    t = low.unless(is_wide, low - high) / high.unless(is_wide, low + high)
    square = t * t
    angle = (t * square).fma(series(square, lambda k: -((-1) ** k) / (2 * k + 3), 8, 19), t)
    angle = angle.unless(is_wide, angle + math.pi / 4)
    return angle.unless(is_steep, math.pi / 2 - angle)


def atan(x: Register) -> Register:
    return _angle(abs(x), x.step(lambda one: one, 1)).with_sign_of(x)


def atan2(y: Register, x: Register) -> Register:
    height, width = abs(y), abs(x)
    both = height + width
    angle = _angle(height, width).unless(both.equals(0), 0)
    value = angle.unless(x.bits() < 0, math.pi - angle).with_sign_of(y)
    return patched(value, both > _SUM_OVERFLOWS, lambda: from_library("atan2", y, x))


def _other_side(x: Register) -> Register:
    return ((1 - x) * (x + 1)).sqrt()


def asin(x: Register) -> Register:
    return _angle(abs(x), _other_side(x)).with_sign_of(x)


def acos(x: Register) -> Register:
    angle = _angle(_other_side(x), abs(x))
    return angle.unless(x < 0, math.pi - angle)
