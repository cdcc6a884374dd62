"""Convolutions, pools and resizing, in any number of spatial axes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from regraft.testing.reference.elementwise import divide
from regraft.testing.reference.reductions import mean, widened
from regraft.testing.reference.table import Array, Table, is_float

Numbers = Sequence[int]

OPERATORS = Table()


def _canonical(layout: str) -> str:
    """The same axes with the batch, or the output channels, first, and the spatial ones last."""
    if not layout.isalpha():
        raise NotImplementedError(f"the reference has no blocked layout, such as {layout}")
    return "".join(sorted(layout, key="NOCIDHW".index))


def _read(x: Array, layout: str) -> Array:
    return x.transpose([layout.index(axis) for axis in _canonical(layout)])


def _written(x: Array, layout: str) -> Array:
    return x.transpose([_canonical(layout).index(axis) for axis in layout])


def _padded(x: Array, padding: Numbers, value: Any = 0) -> Array:
    """A negative width crops."""
    widths = np.reshape(padding, (2, -1)).T
    wide = np.pad(x, [(0, 0), (0, 0), *np.maximum(widths, 0)], constant_values=value)
    return wide[..., *(slice(max(-low, 0), min(high, 0) or None) for low, high in widths)]


def _windows(x: Array, size: Numbers, strides: Numbers, dilation: Numbers) -> Array:
    """The axes of `x`, with one position for each window, and then those of a window."""
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(size, dilation, strict=True)]
    every = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    return every[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilation))]


def _correlated(x: Array, weight: Array, strides: Numbers, dilation: Numbers, groups: int) -> Array:
    places, taps = "xyz"[: x.ndim - 2], "uvw"[: x.ndim - 2]
    windows = _windows(x, weight.shape[2:], strides, dilation)
    if x.shape[1] != weight.shape[1] * groups:
        raise ValueError("the weight has another number of channels")
    pairs = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    formula = f"ni{places}{taps},oi{taps}->no{places}"
    return np.concatenate([np.einsum(formula, *pair) for pair in pairs], 1)


def _transposed(
    x: Array, weight: Array, strides: Numbers, dilation: Numbers, groups: int, crop: Numbers
) -> Array:
    """Each element of `x` adds a copy of the weight to the result."""
    sizes, taps, steps, gaps = map(np.array, (x.shape[2:], weight.shape[2:], strides, dilation))
    spans = (sizes - 1) * steps + 1
    shape = len(x), len(weight) * groups, *(spans + (taps - 1) * gaps)
    result = np.zeros(shape, x.dtype)
    pairs = list(zip(np.split(x, groups, 1), np.split(weight, groups, 1), strict=True))
    for tap in np.ndindex(*taps):
        parts = [np.einsum("ni...,oi->no...", part, each[..., *tap]) for part, each in pairs]
        key = slice(None), slice(None), *map(slice, tap * gaps, tap * gaps + spans, steps)
        result[key] += np.concatenate(parts, 1)
    return _padded(result, [-width for width in crop])


@OPERATORS.define(*(f"nn.conv{rank}d{kind}" for rank in "123" for kind in ("", "_transpose")))
def convolution(
    x: Array,
    weight: Array,
    *,
    padding: Numbers,
    data_layout: str,
    kernel_layout: str,
    out_layout: str | None,
    out_dtype: str | None,
    output_padding: Numbers | None = None,
    **window: Any,
) -> Array:
    x = widened(_read(x, data_layout), out_dtype)
    weight = widened(_read(weight, kernel_layout), out_dtype)
    if output_padding is None:
        result = _correlated(_padded(x, padding), weight, **window)
    else:
        crop = np.subtract(padding, [0] * len(output_padding) + list(output_padding))
        result = _transposed(x, weight, crop=crop.tolist(), **window)
    return _written(result, out_layout or data_layout)


def _pool(
    is_mean: bool,
    x: Array,
    *,
    pool_size: Numbers,
    strides: Numbers,
    dilation: Numbers,
    padding: Numbers,
    ceil_mode: bool,
    count_include_pad: bool,
    layout: str,
    out_layout: str | None,
) -> Array:
    x = _read(x, layout)
    rank, sizes = x.ndim - 2, np.array(x.shape[2:])
    low, high = np.reshape(padding, (2, -1))
    room = low + sizes + high - (np.subtract(pool_size, 1) * dilation + 1)
    last = room + (-room % strides if ceil_mode else 0)
    # A last window that would start in the padding is dropped.
    beyond = np.where((last > room) & (last < low + sizes), last - room, 0)

    def reduced(combine: np.ufunc, array: Array, in_padding: Any, outside: Any) -> Array:
        wide = _padded(_padded(array, padding, in_padding), [0] * rank + list(beyond), outside)
        windows = _windows(wide, pool_size, strides, dilation)
        return np.asarray(combine.reduce(windows, tuple(range(-rank, 0)), array.dtype))

    ones = np.ones((1, 1, *sizes), x.dtype)
    if is_mean:
        result = divide(reduced(np.add, x, 0, 0), reduced(np.add, ones, count_include_pad, 0))
    else:
        least = -np.inf if is_float(x) else np.iinfo(x.dtype).min
        result = reduced(np.maximum, x, least, least)
    return _written(result, out_layout or layout)


OPERATORS |= {f"nn.avg_pool{rank}d": partial(_pool, True) for rank in "123"}
OPERATORS |= {f"nn.max_pool{rank}d": partial(_pool, False) for rank in "123"}


@OPERATORS.define(*(f"nn.adaptive_avg_pool{rank}d" for rank in "123"))
def adaptive_pool(
    x: Array, output_size: Numbers | None, layout: str, out_layout: str | None
) -> Array:
    x = _read(x, layout)
    for axis, count in enumerate(output_size or (), 2):
        edges = itertools.pairwise(range(0, x.shape[axis] * (count + 1), x.shape[axis]))
        bins = [x.take(range(low // count, -(-high // count)), axis) for low, high in edges]
        x = np.concatenate([mean(each, (axis,)) for each in bins], axis)
    return _written(x, out_layout or layout)


def _as_in_onnx(operator: str, *operands: Array | None, **attrs: Any) -> Array:
    """One operator of ONNX's reference, which is NumPy too."""
    from onnx import helper  # onnx is slow to import.
    from onnx.reference import ReferenceEvaluator

    names = ["" if each is None else f"x{at}" for at, each in enumerate(operands)]
    run: Callable[..., Any] = ReferenceEvaluator(
        helper.make_node(operator, names, "y", **attrs)
    ).run
    return np.asarray(run(None, dict(zip(names, operands, strict=True)))[0])


_ROUNDING = {"round": "round_prefer_ceil", "": "floor"}


@OPERATORS.define("image.resize2d", "image.resize3d")
def resize(x: Array, size: Numbers, *, layout: str, method: str, **attrs: Any) -> Array:
    x, coordinates = _read(x, layout), attrs["coordinate_transformation_mode"]
    if coordinates.startswith("tf_"):
        raise NotImplementedError(f"the reference has no resize with {coordinates}")
    result = _as_in_onnx(
        "Resize",
        *(x, None, None, np.array([*x.shape[:2], *size])),
        mode=method.removesuffix("_neighbor"),
        coordinate_transformation_mode=coordinates,
        nearest_mode=_ROUNDING.get(attrs["rounding_method"], attrs["rounding_method"]),
        cubic_coeff_a=attrs["cubic_alpha"],
        exclude_outside=attrs["cubic_exclude"],
    )
    return _written(result, layout)
