"""Resize, as weighted reads along one axis at a time.

TVM's operator takes its scale from the rounded size of the result, which samples other places.
"""

import functools

import numpy as np
from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, is_float, same
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import lengths
from regraft.frontends.onnx.values import Node, converts
from regraft.frontends.sampling import cubic_weight

# A scale such as 0.5 or 1.25 multiplies without rounding, so the new size stays an expression.
_LARGEST_EXACT_DENOMINATOR = 256
_ROUNDINGS = {
    "ceil": relax.op.ceil,
    "floor": relax.op.floor,
    "round_prefer_ceil": lambda at: relax.op.floor(at + _real(0.5)),
    "round_prefer_floor": lambda at: relax.op.ceil(at - _real(0.5)),
}


def _real(value: float) -> Expr:
    return constant(value, "float32")


@converts("Resize", "Upsample")
def resize(b: Builder, node: Node) -> Expr:
    x, is_nearest = node.tensor(0), node.attrs.get("mode", "nearest") == "nearest"
    dtype = dtype_of(x)
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    if node.attrs.get("antialias") or policy != "stretch":
        raise ModelError("antialias and keep_aspect_ratio_policy are not supported")
    if not is_nearest and not is_float(dtype):
        raise ModelError("interpolation between integers is not supported")
    x = x if is_nearest else arrays.cast(b, x, accumulator(dtype))
    for axis, (length, scale) in _targets(b, node).items():
        old = dims(x)[axis]
        if same(old, length) and scale in (None, 1):
            continue
        at = b.emit(_coordinates(b, node, old, length, scale))
        if is_nearest:
            x = _read(b, x, axis, _ROUNDINGS[_rounding(node, scale)](at))
        else:
            x = _interpolated(b, node, x, axis, at)
    return arrays.cast(b, x, dtype)


def _targets(b: Builder, node: Node) -> dict[int, tuple[Size, float | None]]:
    """The new length of each axis, and the scale if that is what the node gives."""
    shape = node.value(0).shape
    axes = [arrays.axis_of(axis, len(shape)) for axis in node.attrs.get("axes", range(len(shape)))]
    if node.has(3) and not arrays.is_empty(node.value(3).shape):
        return {axis: (n, None) for axis, n in zip(axes, lengths(node, 3), strict=True)}
    scales = node.attrs.get("scales") or node.value(1 if node.opset < 11 else 2).constant
    if scales is None:
        raise ModelError("the scales are known only when the model runs")
    pairs = zip(axes, map(float, scales), strict=True)
    return {axis: (_scaled(b, shape[axis], scale), scale) for axis, scale in pairs}


def _scaled(b: Builder, length: Size, scale: float) -> Size:
    """`length * scale` in float32, rounded down, as ONNX Runtime computes it."""
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    above, below = scale.as_integer_ratio()
    if below <= _LARGEST_EXACT_DENOMINATOR:
        return b.simplify(length * above // below)
    return b.read_sizes(b.emit(arrays.cast(b, length, "float32") * _real(scale)))[0]


def _rounding(node: Node, scale: float | None) -> str:
    if node.opset < 11:
        return "ceil" if scale is not None and scale < 1 else "floor"
    return str(node.attrs.get("nearest_mode", "round_prefer_floor"))


def _coordinates(b: Builder, node: Node, old: Size, new: Size, scale: float | None) -> Expr:
    """Where on the old axis each new position lies. In float32, to round as ONNX Runtime does."""
    at, half, one = arrays.ramp(b, 0, new, dtype="float32"), _real(0.5), _real(1)
    before, after = (arrays.cast(b, length, "float32") for length in (old, new))
    factor = b.emit(after / before) if scale is None else _real(scale)
    centred = b.emit((at + half) / factor - half)
    default = "asymmetric" if node.opset < 11 else "half_pixel"
    match node.attrs.get("coordinate_transformation_mode", default):
        case "asymmetric":
            return at / factor
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return before * half * (one - after / (factor * before)) + centred
        case "pytorch_half_pixel":
            return relax.op.where(relax.op.greater(after, one), centred, _real(0))
        case "tf_half_pixel_for_nn":
            return (at + half) / factor
        case "align_corners":
            return at * (before - one) / relax.op.maximum(after - one, one)
        case mode:
            raise ModelError(f"the coordinate transformation {mode!r} is not supported")


def _read(b: Builder, x: Expr, axis: int, at: Expr) -> Expr:
    """Reads positions along an axis, clamped to its ends."""
    last = arrays.cast(b, dims(x)[axis] - 1, "int64")
    index = relax.op.maximum(relax.op.astype(at, "int64"), constant(0, "int64"))
    return b.emit(ops.take(x, b.emit(relax.op.minimum(index, last)), axis))


def _interpolated(b: Builder, node: Node, x: Expr, axis: int, at: Expr) -> Expr:
    is_cubic = node.attrs["mode"] == "cubic"
    floor = b.emit(relax.op.floor(at))
    taps = [b.emit(floor + _real(offset)) for offset in (range(-1, 3) if is_cubic else range(2))]
    distances = [b.emit(relax.op.abs(at - tap)) for tap in taps]
    slope = node.attrs.get("cubic_coeff_a", -0.75)
    weights = [b.emit(cubic_weight(d, slope) if is_cubic else _real(1) - d) for d in distances]
    if node.attrs.get("exclude_outside"):
        weights = _only_inside(b, weights, taps, dims(x)[axis])
    trailing = range(1, x.ty.ndim - axis)
    terms = [
        _read(b, x, axis, tap) * arrays.unsqueeze(b, arrays.cast(b, weight, dtype_of(x)), trailing)
        for tap, weight in zip(taps, weights, strict=True)
    ]
    return b.emit(functools.reduce(relax.op.add, terms))


def _only_inside(b: Builder, weights: list[Expr], taps: list[Expr], length: Size) -> list[Expr]:
    end, zero = arrays.cast(b, length, "float32"), _real(0)
    kept = [
        b.emit(relax.op.where(relax.op.logical_and(tap >= zero, tap < end), weight, zero))
        for weight, tap in zip(weights, taps, strict=True)
    ]
    total = b.emit(functools.reduce(relax.op.add, kept))
    return [b.emit(weight / total) for weight in kept]
