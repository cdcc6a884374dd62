"""`exp`, `log`, and the functions that are made of them.

The tables, highest power first, are minimax fits for float32 on the ranges named beside them.
"""

import math
from collections.abc import Callable

import numpy as np

from regraft.kernels.cpu.elementary.registers import (
    Register,
    from_library,
    nearest,
    patched,
    polynomial,
)

# (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2
_EXP = (0.0013814558, 0.008368736, 0.04166839, 0.16666521, 0.49999994)
# (log(1 + f) - f) / f**2 for sqrt(1/2) <= 1 + f <= sqrt(2)
_LOG = (
    *(-0.076247886, 0.12907688, -0.13243395, 0.14181344, -0.16608976),
    *(0.20001996, -0.25001588, 0.33333325, -0.49999988),
)
# erf(x) / x in x**2, for |x| <= 1
_ERF = (
    *(7.853858e-05, -0.00080101925, 0.0051883277, -0.026853811),
    *(0.112835854, -0.37612626, 1.1283791),
)
# 1 - erf(x) in x - 2.5, for 1 <= x <= 3.92, beyond which it rounds to zero
_ERFC = (
    *(9.1247275e-06, -2.1040629e-05, -6.188817e-05, 0.00027890014, -0.00028650503),
    *(-0.0005703696, 0.0028181728, -0.0061032474, 0.008615319, -0.008353236),
    *(0.0054466524, -0.0021780804, 0.00040693162),
)
# The first part has so few bits that its product with an exponent is exact.
_LOG_2 = {
    "float32": (355 / 512, math.log(2) - 355 / 512),
    "float64": (2977044472 / 2**32, -4.2009150726810846e-11),
}
_LOG10_2 = 1233 / 4096, math.log10(2) - 1233 / 4096
# Outside these, `exp` rounds to zero or overflows.
_RANGE = {"float32": (-104.0, 89.0), "float64": (-746.0, 710.0)}
LARGEST_EXPONENT = 88
"""Beyond this, a float32's exponential may overflow where a function made of it does not."""


def _reduced(x: Register) -> tuple[Register, Register]:
    """The integer n and the small r for which x is n * log(2) + r."""
    (high, low), (n, low_bits) = _LOG_2[x.dtype], nearest(x, 1 / math.log(2))
    unused = np.finfo(x.dtype).bits - 16
    return low_bits << unused >> unused, n.fma(-low, n.fma(-high, x))


def _curvature(r: Register, terms: int = 12) -> Register:
    """(exp(r) - 1 - r) / r**2. A float64 takes this many `terms` of the series."""
    if r.is_double:
        return polynomial([1 / math.factorial(k) for k in range(terms + 1, 1, -1)], r)
    return polynomial(_EXP, r)


def _power_of_two(exponent: Register, dtype: str) -> Register:
    info = np.finfo(dtype)
    return (exponent + (info.maxexp - 1) << info.nmant).view(dtype)


def exp(x: Register) -> Register:
    """exp(n * log(2) + r) is 2**n * exp(r). The power comes in halves, since it may not fit."""
    low, high = _RANGE[x.dtype]
    # Arithmetic that underflows is slow on some CPUs, and attention masks ask for much of it.
    vanishes = x < low
    n, r = _reduced(x.unless(x > high, high).unless(vanishes, 0))
    near_one, half = _curvature(r).fma(r, 1).fma(r, 1), n >> 1
    scaled = near_one * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)
    return scaled.unless(vanishes, 0)


def exp2(x: Register) -> Register:
    """Of float32. A whole number gives an exact power."""
    x = x.unless(x < -160, -160).unless(x > 160, 160)
    whole, low_bits = nearest(x, 1)
    r, n = (x - whole) * math.log(2), low_bits << 16 >> 16
    near_one, half = _curvature(r).fma(r, 1).fma(r, 1), n >> 1
    return near_one * _power_of_two(half, x.dtype) * _power_of_two(n - half, x.dtype)


def moderate_exp(x: Register) -> Register:
    """exp(x) in fewer steps, for an x whose result is neither huge nor tiny."""
    n, r = _reduced(x)
    return _curvature(r).fma(r, 1).fma(r, 1) * _power_of_two(n, x.dtype)


def expm1(x: Register) -> Register:
    return patched(bounded_expm1(x), x > LARGEST_EXPONENT, lambda: from_library("expm1", x))


def bounded_expm1(x: Register) -> Register:
    """exp(x) - 1, for an x up to `LARGEST_EXPONENT`."""
    n, r = _reduced(x.unless(x < -40, -40))
    scale = _power_of_two(n, x.dtype)
    return (r * r).fma(_curvature(r), r).fma(scale, scale - 1).with_sign_of(x)


def _split(x: Register) -> tuple[Register, Register]:
    """The whole number n and the m near one for which a positive, normal x is 2**n * m."""
    digits, bits = np.finfo(x.dtype).nmant, x.bits()
    exponent = bits - int(np.sqrt(0.5, dtype=x.dtype).view(bits.dtype)) >> digits
    return exponent.astype("int32").astype(x.dtype), (bits - (exponent << digits)).view(x.dtype)


def _log_near_one(m: Register, terms: int = 10) -> Register:
    f = m - 1
    if not m.is_double:
        return (f * f).fma(polynomial(_LOG, f), f)
    # It is 2 * atanh(s), and 2 * s is f - s * f.
    s = f / (m + 1)
    square = s * s
    rest = polynomial([2 / k for k in range(2 * terms + 1, 1, -2)], square)
    return s.fma(square.fma(rest, -f), f)


def _logarithm(x: Register, joined: Callable[[Register, Register], Register]) -> Register:
    """`joined` is given the n and the log(m) for which x is 2**n * m."""
    info = np.finfo(x.dtype)
    is_subnormal = x < float(info.smallest_normal)
    n, m = _split(abs(x.unless(is_subnormal, x * 2.0**info.nmant)))
    finite = joined(n.unless(is_subnormal, n - info.nmant), _log_near_one(m))
    return finite.where(x < math.inf, x).where(x > 0, math.nan).unless(x.equals(0), -math.inf)


def log(x: Register) -> Register:
    high, low = _LOG_2[x.dtype]
    return _logarithm(x, lambda n, rest: n.fma(high, n.fma(low, rest)))


def log2(x: Register) -> Register:
    return _logarithm(x, lambda n, rest: rest.fma(math.log2(math.e), n))


def log10(x: Register) -> Register:
    """Of float32. The large term is exact, so a power of ten gives a whole number."""
    high, low = _LOG10_2
    return _logarithm(x, lambda n, rest: n.fma(high, n.fma(low, rest * math.log10(math.e))))


def log1p(x: Register) -> Register:
    """The second term makes up for the rounding of the sum."""
    rounded = x + 1
    lost = ((x - (rounded - 1)) / rounded).where((rounded > 0) & (rounded < math.inf), 0)
    return (log(rounded) + lost).with_sign_of(x)


def _power_of_size(size: Register, y: Register) -> Register:
    """In float64, since `y` multiplies the logarithm's error. About 33 bits are right."""
    n, m = _split(size.astype("float64"))
    n = n.unless(size.equals(0), -math.inf).where(size < math.inf, size.astype("float64"))
    exponent = n.fma(math.log(2), _log_near_one(m, terms=6)) * y.astype("float64")
    low, high = _RANGE[size.dtype]
    n, r = _reduced(exponent.unless(exponent < low, low).unless(exponent > high, high))
    near_one = _curvature(r, terms=7).fma(r, 1).fma(r, 1)
    return (near_one * _power_of_two(n, "float64")).astype(size.dtype)


def power(x: Register, y: Register) -> Register:
    """Of float32."""
    size, half = abs(x), y * 0.5
    value = _power_of_size(size, y).unless(y.equals(0) | size.equals(1), 1)
    is_whole = y.trunc().equals(y)
    value = value.unless(is_whole & ~half.trunc().equals(half), value.with_sign_of(x))
    return value.unless((x < 0) & (x > -math.inf) & ~is_whole, math.nan)


def erf(x: Register) -> Register:
    size = abs(x)
    tail = polynomial(_ERFC, size - 2.5).where(size < 3.92, 0)
    return (1 - tail).with_sign_of(x).where(size > 1, x * polynomial(_ERF, x * x))
