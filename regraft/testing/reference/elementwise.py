"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from collections.abc import Callable

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and its kin)
import numpy as np

from regraft.testing.reference.table import Array, Table, Undefined, is_float

_AS_IN_NUMPY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh exp floor isfinite isinf isnan log negative
    sign sin sinh sqrt square tan tanh trunc logical_not add subtract multiply atan2 maximum minimum
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor where
"""
_erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


OPERATORS = Table({name: getattr(np, name) for name in _AS_IN_NUMPY.split()})
OPERATORS |= {
    "bitwise_not": np.invert,
    "erf": _erf,
    "ewise_fma": lambda x, y, z: x * y + z,
    "log_add_exp": np.logaddexp,
    "round": np.round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": sigmoid,
    "nn.dropout": lambda x, rate: (x, np.ones_like(x)),
    "nn.gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "nn.leakyrelu": lambda x, alpha: np.where(x > 0, x, alpha * x),
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.silu": lambda x: x * sigmoid(x),
}


@OPERATORS.define("nn.gelu_tanh")
def gelu_tanh(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


@OPERATORS.define("nn.selu")
def selu(x: Array) -> Array:
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0)))


@OPERATORS.define("nn.softplus")
def softplus(x: Array, beta: float, threshold: float) -> Array:
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


@OPERATORS.define("nn.prelu")
def prelu(x: Array, alpha: Array, axis: int) -> Array:
    return np.where(x > 0, x, x * along(alpha, axis, x.ndim))


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector`, shaped to broadcast along one axis."""
    shape = [1] * rank
    if vector.size != 1:
        shape[axis] = vector.size
    return vector.reshape(shape)


@OPERATORS.define("clip")
def clip(x: Array, low: float, high: float) -> Array:
    """Where the bounds cross, the upper one wins. In stock TVM the lower one does."""
    bounds = [cast(np.asarray(each), str(x.dtype)) for each in (low, high)]
    return np.asarray(np.minimum(np.maximum(x, bounds[0]), bounds[1]))


def _dividing(function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    if not is_float(x):
        x, y = np.broadcast_arrays(x, y)
        if (y == 0).any():
            raise Undefined("an integer is divided by zero")
        if x.dtype.kind == "i" and ((x == np.iinfo(x.dtype).min) & (y == -1)).any():
            raise Undefined("the least integer is divided by -1")
    return function(x, y)


def _quotient(x: Array, y: Array) -> Array:
    """Integers round towards zero."""
    return np.asarray(x / y if is_float(x) else (x - np.fmod(x, y)) // y)


def _floor_quotient(x: Array, y: Array) -> Array:
    return np.asarray(np.floor(x / y) if is_float(x) else x // y)


divide = functools.partial(_dividing, _quotient)
OPERATORS |= {
    "divide": divide,
    "floor_divide": functools.partial(_dividing, _floor_quotient),
    "floor_mod": functools.partial(_dividing, np.mod),
    "mod": functools.partial(_dividing, np.fmod),
}


@OPERATORS.define("power")
def power(x: Array, y: Array) -> Array:
    if not is_float(y) and (y < 0).any():
        raise Undefined("an integer is raised to a negative power")
    # An array of exponents keeps NumPy from taking x ** 0.5 for sqrt(x), which differs at -inf.
    return np.asarray(np.power(*(each.copy() for each in np.broadcast_arrays(x, y))))


def _shifting(function: np.ufunc, x: Array, by: Array) -> Array:
    if ((by < 0) | (by >= 8 * x.itemsize)).any():
        raise Undefined("a shift is negative, or as wide as its type")
    return np.asarray(function(x, by))


OPERATORS["left_shift"] = functools.partial(_shifting, np.left_shift)
OPERATORS["right_shift"] = functools.partial(_shifting, np.right_shift)


@OPERATORS.define("astype", "wrap_param")
def cast(x: Array, dtype: str) -> Array:
    if is_float(x) and "int" in dtype:
        limits, whole = np.iinfo(dtype), np.trunc(x)
        if not ((whole >= limits.min) & (whole < float(limits.max + 1))).all():
            raise Undefined(f"a float that {dtype} cannot hold is cast to it")
    with np.errstate(all="ignore"):
        return x.astype(dtype)


@OPERATORS.define("quantize")
def quantize(x: Array, scale: Array, zero: Array, axis: int, out_dtype: str) -> Array:
    steps = np.round(x / along(scale, axis, x.ndim)) + along(zero, axis, x.ndim)
    return cast(np.clip(steps, np.iinfo(out_dtype).min, np.iinfo(out_dtype).max), out_dtype)


@OPERATORS.define("dequantize")
def dequantize(x: Array, scale: Array, zero: Array, axis: int, out_dtype: str) -> Array:
    steps = x.astype(np.float64) - along(zero, axis, x.ndim)
    return cast(steps * along(scale, axis, x.ndim), out_dtype)


@OPERATORS.define("bucketize")
def bucketize(x: Array, boundaries: Array, out_int32: bool, right: bool) -> Array:
    if not (boundaries[:-1] <= boundaries[1:]).all():
        raise Undefined("the boundaries are not sorted")
    buckets = np.searchsorted(boundaries, x, "right" if right else "left")
    return np.asarray(buckets, "int32" if out_int32 else "int64")
