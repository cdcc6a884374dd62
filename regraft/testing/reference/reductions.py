"""Reductions, scans, sorts and products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from regraft.testing.reference.elementwise import cast, divide
from regraft.testing.reference.table import Array, Table, Undefined, is_float

Axes = tuple[int, ...] | None

OPERATORS = Table(
    {
        "einsum": lambda tensors, subscripts: np.einsum(subscripts, *tensors),
        "outer": np.outer,
        "prod": lambda x, axis, keepdims: np.prod(x, axis, x.dtype, keepdims=keepdims),
        "sum": lambda x, axis, keepdims: np.sum(x, axis, x.dtype, keepdims=keepdims),
    }
)


def _count(x: Array, axis: Axes) -> int:
    return x.size if axis is None else math.prod(x.shape[at] for at in axis)


def _extreme(is_greatest: bool, x: Array, axis: Axes, keepdims: bool) -> Array:
    """The maximum or the minimum. Of no elements, it is the type's lowest or highest value."""
    if x.dtype == bool:
        return np.asarray((np.any if is_greatest else np.all)(x, axis, keepdims=keepdims))
    limits = (-np.inf, np.inf) if is_float(x) else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    function = np.max if is_greatest else np.min
    return np.asarray(function(x, axis, keepdims=keepdims, initial=limits[not is_greatest]))


OPERATORS |= {
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": np.argmax,
    "argmin": np.argmin,
}


@OPERATORS.define("mean")
def mean(x: Array, axis: Axes, keepdims: bool = True) -> Array:
    total = np.asarray(np.sum(x, axis, x.dtype, keepdims=keepdims))
    return divide(total, np.asarray(_count(x, axis)).astype(x.dtype))


@OPERATORS.define("variance")
def variance(x: Array, axis: Axes, keepdims: bool = True) -> Array:
    return mean(np.square(x - mean(x, axis)), axis, keepdims)


OPERATORS["std"] = lambda x, axis, keepdims: np.sqrt(variance(x, axis, keepdims))


@OPERATORS.define("collapse_sum_to")
def collapse_sum_to(x: Array, shape: Sequence[int]) -> Array:
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(at for at, size in enumerate(padded) if size == 1)
    return np.reshape(np.sum(x, axes, x.dtype), shape)


OPERATORS["collapse_sum_like"] = lambda x, like: collapse_sum_to(x, like.shape)


def _scan(combine: np.ufunc, x: Array, axis: int | None, dtype: str, exclusive: bool) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    x = np.moveaxis(widened(x, dtype), axis, 0)
    if exclusive:
        x = np.concatenate([np.full_like(x[:1], combine.identity), x[:-1]])
    return np.moveaxis(combine.accumulate(x, 0, x.dtype), 0, axis)


OPERATORS |= {"cumsum": partial(_scan, np.add), "cumprod": partial(_scan, np.multiply)}


def widened(x: Array, dtype: str | None) -> Array:
    """`x` in the type in which an operator with this result accumulates."""
    if not dtype:
        return x
    return x.astype(np.float64) if "float" in dtype else cast(x, dtype)


@OPERATORS.define("matmul")
def matmul(x: Array, y: Array, out_dtype: str | None = None) -> Array:
    return np.asarray(widened(x, out_dtype) @ widened(y, out_dtype))


@OPERATORS.define("argsort")
def argsort(x: Array, axis: int, descending: bool, dtype: str = "int64") -> Array:
    """Stable in either direction."""
    if is_float(x) and np.isnan(x).any():
        raise Undefined("NaN has no place in an order")
    reverse = np.negative if is_float(x) else np.invert
    return np.argsort(reverse(x) if descending else x, axis, stable=True).astype(dtype)


@OPERATORS.define("sort")
def sort(x: Array, axis: int, descending: bool) -> Array:
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


@OPERATORS.define("topk")
def topk(x: Array, k: int, axis: int, ret_type: str, largest: bool, dtype: str) -> Any:
    order = argsort(x, axis, largest).take(range(k if k > 0 else x.shape[axis]), axis)
    values, indices = np.take_along_axis(x, order, axis), order.astype(dtype)
    return {"both": (values, indices), "values": values, "indices": indices}[ret_type]


@OPERATORS.define("median")
def median(x: Array, axis: Axes, keepdims: bool) -> Any:
    """The lower median. Along one axis, its position is a second result."""
    flat, (at,) = (x.ravel(), (0,)) if axis is None else (x, axis)
    middle = argsort(flat, at, False).take([(flat.shape[at] - 1) // 2], at)
    values = np.take_along_axis(flat, middle, at)
    if axis is None:
        return values.reshape((1,) * x.ndim if keepdims else ())
    return (values, middle) if keepdims else (values.squeeze(at), middle.squeeze(at))
