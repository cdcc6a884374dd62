"""Converters that make tensors or change their shapes."""

import math

import numpy as np
from tvm import relax, tirx

from regraft.frontends import arrays, padding
from regraft.frontends.arithmetic import saturated
from regraft.frontends.bits import bitcast
from regraft.frontends.builder import (
    LONGEST,
    Builder,
    Expr,
    Size,
    dims,
    dtype_of,
    equal,
    is_float,
    is_float8,
    prim,
    same,
)
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import lengths, sizes
from regraft.frontends.onnx.values import Node, Value, converts, dtype_named, refuse_packed
from regraft.indexing.integers.nonlinear import BEYOND_ANY_SIZE

_PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


@converts("Constant")
def constant(b: Builder, node: Node) -> Value:
    ((kind, value),) = node.attrs.items()
    if kind == "value":
        return Value.stored(value)
    if not kind.startswith(("value_int", "value_float")):
        raise ModelError(f"{kind} is not supported")
    return Value.known(np.array(value), "int64" if "int" in kind else "float32")


@converts("Identity")
def identity(b: Builder, node: Node) -> Value:
    return node.value(0)


@converts("OptionalHasElement")
def is_given(b: Builder, node: Node) -> Value:
    return Value.known(np.bool_(node.has(0)), "bool")


@converts("Dropout")
def dropout(b: Builder, node: Node) -> list[Value | Expr]:
    is_training = node.has(2) and node.value(2).constant != 0
    if is_training and not (node.has(1) and node.value(1).constant == 0):
        raise ModelError("training_mode is not supported")
    return [node.value(0), arrays.full(b, node.value(0).shape, True, "bool")]


@converts("Cast", "CastLike")
def cast(b: Builder, node: Node) -> Expr:
    dtype = dtype_named(node.attrs["to"]) if node.op == "Cast" else node.value(1).dtype
    refuse_packed(dtype)
    if (known := node.value(0).elements) is not None and known.dtype == object and known.size == 1:
        return arrays.reshape(b, arrays.cast(b, known.item(), dtype), known.shape)
    x = node.value(0).unpacked(b)
    if is_float8(dtype) and dtype_of(x) != dtype and node.attrs.get("saturate", 1):
        if dtype.endswith("fnuz") and node.opset < 24:  # Before 24, infinity gives NaN.
            x = arrays.cast(b, x, "float32")
            x = b.emit(relax.op.where(relax.op.isinf(x), arrays.cast(b, np.nan, "float32"), x))
        x = saturated(b, x, dtype)
    return arrays.cast(b, x, dtype)


@converts("BitCast")
def reinterpret(b: Builder, node: Node) -> Expr:
    refuse_packed(dtype := dtype_named(node.attrs["to"]))
    return bitcast(b, node.tensor(0), dtype)


@converts("EyeLike")
def eye(b: Builder, node: Node) -> Expr:
    dtype = dtype_named(node.attrs["dtype"]) if "dtype" in node.attrs else node.value(0).dtype
    on_diagonal = relax.op.equal(
        _diagonals(b, node), arrays.cast(b, node.attrs.get("k", 0), "int64")
    )
    return arrays.cast(b, b.emit(on_diagonal), dtype)


@converts("Trilu")
def triangle(b: Builder, node: Node) -> Expr:
    x, k = node.tensor(0), arrays.cast(b, node.tensor(1) if node.has(1) else 0, "int64")
    compare = relax.op.greater_equal if node.attrs.get("upper", 1) else relax.op.less_equal
    is_kept = compare(_diagonals(b, node), arrays.reshape(b, k, []))
    return relax.op.where(is_kept, x, arrays.cast(b, 0, dtype_of(x)))


def _diagonals(b: Builder, node: Node) -> Expr:
    """Which diagonal each element of the last two axes of the first input is on."""
    rows, columns = (arrays.ramp(b, 0, size) for size in node.value(0).shape[-2:])
    return b.emit(columns - arrays.unsqueeze(b, rows, [1]))


@converts("Shape")
def shape(b: Builder, node: Node) -> Value:
    return Value.known(
        node.value(0).shape[node.attrs.get("start") : node.attrs.get("end")], "int64"
    )


@converts("Size")
def size(b: Builder, node: Node) -> Value:
    count = b.simplify(math.prod(node.value(0).shape))
    return Value.known(np.fromiter([count], object).reshape(()), "int64")


@converts("ConstantOfShape")
def constant_of_shape(b: Builder, node: Node) -> Expr:
    if "value" not in node.attrs:
        return arrays.full(b, lengths(node, 0), 0, "float32")
    fill = Value.stored(node.attrs["value"])
    return arrays.full(b, lengths(node, 0), np.asarray(fill.elements).item(), fill.dtype)


@converts("Range")
def range_(b: Builder, node: Node) -> Expr:
    dtype = node.value(0).dtype
    if not is_float(dtype):
        (start,), (stop,), (step,) = (sizes(node, position) for position in range(3))
        return arrays.ramp(b, start, arrays.range_length(b, start, stop, step), step, dtype)
    start, stop, step = (_scalar(b, node, position) for position in range(3))
    return arrays.arange(b, start, stop, step, dtype)


def _scalar(b: Builder, node: Node, position: int) -> float | Size | Expr:
    """A float input as a number, or as the size that it was cast from, or else as a tensor."""
    value = node.value(position)
    if value.constant is not None:
        return float(value.constant.item())
    source = value.source
    if source and source.op == "Cast" and source.value(0).dtype.startswith("int"):
        return sizes(source, 0)[0]
    return arrays.reshape(b, value.tensor(b), [])


@converts("Reshape")
def reshape(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    old, new = dims(x), sizes(node, 1)
    if not node.attrs.get("allowzero"):
        for axis, wanted in enumerate(new[: len(old)]):
            # A size taken from another tensor means itself, even when that tensor is empty.
            if isinstance(wanted, int) or not b.proves(wanted >= 0):
                new[axis] = b.choose(equal(wanted, 0), old[axis], wanted)
    if not all(isinstance(n, int) or b.proves(n >= 0) for n in new):
        for size in new:
            b.require(size >= -1)
        rest = math.prod(old) // b.most(-math.prod(new), 1)
        new = [b.named(b.choose(n < 0, rest, n)) for n in new]
    return arrays.reshape(b, x, new)


@converts("Flatten")
def flatten(b: Builder, node: Node) -> Expr:
    old, axis = node.value(0).shape, node.attrs.get("axis", 1)
    return arrays.reshape(b, node.tensor(0), [math.prod(old[:axis]), math.prod(old[axis:])])


@converts("Squeeze")
def squeeze(b: Builder, node: Node) -> Expr:
    x, axes = node.tensor(0), node.axes(1)
    if not axes:
        axes = [axis for axis, n in enumerate(dims(x)) if arrays.stretches(b, n)]
        for axis in set(range(x.ty.ndim)) - set(axes):  # A 1 here would change the rank.
            b.require(tirx.NE(prim(dims(x)[axis]), prim(1)))
    return arrays.squeeze(b, x, axes)


@converts("Unsqueeze")
def unsqueeze(b: Builder, node: Node) -> Expr:
    return arrays.unsqueeze(b, node.tensor(0), node.axes(1) or [])


@converts("Transpose")
def transpose(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    return arrays.permute(b, x, node.attrs.get("perm", range(x.ty.ndim)[::-1]))


@converts("Expand")
def expand(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    own, target = dims(x), lengths(node, 1)
    for axis in range(-min(len(own), len(target)), 0):
        if not arrays.stretches(b, own[axis]) and not isinstance(target[axis], int):
            target[axis] = _stretched(b, own[axis], target[axis])
    return arrays.broadcast_to(b, x, arrays.broadcast_shape(b, own, target))


def _stretched(b: Builder, own: Size, target: Size) -> Size:
    """The size of an axis that does not broadcast. The target must equal it, or be 1."""
    if not isinstance(own, int) and not same(own, target):
        b.require(tirx.any(equal(own, target), equal(target, 1)))
    return own


@converts("Tile")
def tile(b: Builder, node: Node) -> Expr:
    return arrays.tile(b, node.tensor(0), lengths(node, 1))


@converts("Concat")
def concat(b: Builder, node: Node) -> Expr:
    return arrays.concat(b, node.tensors(), node.attrs["axis"])


@converts("Split")
def split(b: Builder, node: Node) -> list[Expr]:
    x, axis = node.tensor(0), node.axis(0)
    parts = lengths(node, 1) if node.has(1) else node.attrs.get("split")
    if not parts:
        total, count = dims(x)[axis], len(node.proto.output)
        most = b.simplify((total + count - 1) // count)
        parts = [most] * (count - 1) + [b.simplify(total - most * (count - 1))]
    return arrays.split(b, x, axis, parts)


def slices(node: Node) -> dict[int, tuple[Size, Size, Size]]:
    """The start, stop and step that a Slice applies to each axis."""
    starts = sizes(node, 1) if node.has(1) else node.attrs["starts"]
    stops = sizes(node, 2) if node.has(2) else node.attrs["ends"]
    steps = sizes(node, 4) if node.has(4) else [1] * len(starts)
    rank = len(node.value(0).shape)
    axes = [arrays.axis_of(axis, rank) for axis in node.axes(3) or range(len(starts))]
    starts, stops = ([_clamped(n, BEYOND_ANY_SIZE) for n in ends] for ends in (starts, stops))
    steps = [_clamped(n, LONGEST) for n in steps]
    return dict(zip(axes, zip(starts, stops, steps, strict=True), strict=True))


def _clamped(n: Size, limit: int) -> Size:
    """Exporters write "to the end" as the largest int64, on which arithmetic would overflow."""
    return max(-limit, min(n, limit)) if isinstance(n, int) else n


@converts("Slice")
def slice_(b: Builder, node: Node) -> Expr:
    x = node.tensor(0)
    for axis, (start, stop, step) in slices(node).items():
        length = dims(x)[axis]
        if not b.proves(step > 0):  # Going backwards from before the axis, ONNX starts at 0.
            start = b.most(start, -length)
        x = arrays.narrow(b, x, axis, arrays.window(b, length, start, stop, step))
    return x


@converts("Pad")
def pad(b: Builder, node: Node) -> Expr:
    x, mode = node.tensor(0), node.attrs.get("mode", "constant")
    widths = sizes(node, 1) if node.has(1) else node.attrs["pads"]
    axes = [arrays.axis_of(axis, x.ty.ndim) for axis in node.axes(3) or range(x.ty.ndim)]
    sides = dict(zip(axes, zip(widths[: len(axes)], widths[len(axes) :], strict=True), strict=True))
    if mode in _PAD_MODES:
        return padding.from_itself(b, x, sides, _PAD_MODES[mode])
    if mode != "constant":
        raise ModelError(f"the mode {mode!r} is not supported")
    given = node.has(2) and not arrays.is_empty(node.value(2).shape)
    return padding.with_value(b, x, sides, node.scalar(2) if given else node.attrs.get("value", 0))
