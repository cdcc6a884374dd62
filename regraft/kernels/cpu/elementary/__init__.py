"""The elementary functions and integer division, on vectors.

A function of floats is within 4 ulp over its whole range. It is a polynomial after a reduction
of its argument. The rare lanes that this cannot serve, such as a sine of 1e30, go to the C library.
"""

from collections.abc import Callable

from regraft.kernels.cpu.elementary import division, exponential, hyperbolic, trigonometric
from regraft.kernels.cpu.elementary.registers import Register

Function = Callable[..., Register]

_OF_BOTH: tuple[Function, ...] = (
    *(exponential.exp, exponential.expm1, exponential.log, exponential.log1p),
    *(trigonometric.sin, trigonometric.cos, trigonometric.tan),
    *(trigonometric.asin, trigonometric.acos, trigonometric.atan, trigonometric.atan2),
    *(hyperbolic.sinh, hyperbolic.cosh, hyperbolic.tanh),
    *(hyperbolic.asinh, hyperbolic.acosh, hyperbolic.atanh),
)
_OF_FLOAT32: tuple[Function, ...] = (
    *_OF_BOTH,
    *(exponential.erf, exponential.power, exponential.log2, exponential.log10, division.fmod),
    exponential.exp2,
)

VECTORISED: dict[str, dict[str, Function]] = {
    "float32": {function.__name__: function for function in _OF_FLOAT32},
    "float64": {function.__name__: function for function in _OF_BOTH},
}
"""The functions of each type, by name. The others call the C library for every lane."""
