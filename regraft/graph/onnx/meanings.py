"""What the attributes of ONNX's operators mean, so that equal meanings compare equal."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from regraft.graph.attributes import (
    Axes,
    Axis,
    AxisSet,
    Inherited,
    Meaning,
    Numbers,
    PerAxis,
    SliceBounds,
    Unknown,
    meaning_of,
    normalised,
    unit_axes,
)
from regraft.graph.onnx.types import element_type
from regraft.graph.onnx.value import NodeValue, OnnxValue
from regraft.graph.sizes import static
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Shape

SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
FIRST_SOFTMAX_OF_ONE_AXIS = 13
OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
ELEMENT_TYPES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type")

_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "DeformConv": 1, "QLinearConv": 3}
_AUTOMATIC = ("SAME_UPPER", "SAME_LOWER", "VALID")
_POOLS = ("AveragePool", "LpPool", "MaxPool", "MaxUnpool")
_PER_SPATIAL_AXIS = {"strides": 1, "dilations": 1, "output_padding": 0, "kernel_shape": None}
_AXES_OF_THE_RESULT = ("OneHot", "Pack", "Unsqueeze")
_SCALARS = ("constant_value", "dft_length", "k", "max", "min", "ratio", "training_mode")


@dataclass(frozen=True)
class Scalar(Meaning):
    """One number, which a tensor of one element may hold."""

    def whole(self, written: Any) -> Any:
        return written[0] if isinstance(written, tuple) and len(written) == 1 else written


@dataclass(frozen=True)
class ElementType(Meaning):
    """One of ONNX's numbers for a type, for which a dtype may stand."""

    def whole(self, written: Any) -> Any:
        return written if isinstance(written, tuple) else element_type(written)


@dataclass(frozen=True)
class AutoPad(Meaning):
    """The `auto_pad` of a node whose pads are known: any that would give those is "NOTSET"."""

    alike: frozenset[str]

    def whole(self, written: Any) -> Any:
        return "NOTSET" if written in self.alike else written


@dataclass(frozen=True)
class NewShape(Numbers):
    """The shape that Reshape gives a static `operand`, with 0 and -1 worked out."""

    operand: tuple[int, ...]

    def whole(self, written: Any) -> Any:
        sizes = super().whole(written)
        if not all(isinstance(size, int) for size in sizes) or 0 in sizes[len(self.operand) :]:
            return sizes
        sizes = [size or self.operand[at] for at, size in enumerate(sizes)]
        rest = math.prod(self.operand) // abs(math.prod(sizes))
        return tuple(rest if size == -1 else size for size in sizes)

    def element(self, written: Any, at: int = 0) -> Any:
        return self.operand[at] if written == 0 and at < len(self.operand) else written


def in_normal_form(node: NodeValue, attrs: dict[str, Any]) -> dict[str, Any]:
    """Normalises the attributes that depend on each other, or differ between opsets."""
    op = node.op
    if op in SOFTMAXES and _flattens(node) and isinstance(axis := attrs["axis"], int):
        axes = tuple(range(node.operands[0].rank or 0))[axis:]
        attrs["axis"] = axes if len(axes) > 1 else axis
    elif op == "GridSample" and attrs["mode"] in tuple(OLD_GRID_MODES.values()):
        attrs["mode"] = attrs["mode"].removeprefix("bi")
    elif op == "Resize":
        attrs |= {name: None for name in ("roi", "scales", "sizes") if attrs[name] == ()}
    elif op == "Reshape" and isinstance(attrs["shape"], tuple) and 0 not in attrs["shape"]:
        attrs["allowzero"] = 0
    elif op == "Split":
        attrs["num_outputs"] = len(node.fields)
    elif "noop_with_empty_axes" in attrs and _is_plain(attrs["axes"]):
        attrs["noop_with_empty_axes"] = 0 if attrs["axes"] else attrs["noop_with_empty_axes"]
        attrs["axes"] = attrs["axes"] or None
    elif attrs.get("auto_pad") in _AUTOMATIC:
        pads = _automatic_pads(node, attrs, attrs["auto_pad"])
        attrs |= {} if pads is None else {"auto_pad": "NOTSET", "pads": pads}
    return attrs


def _is_plain(written: Any) -> bool:
    return not isinstance(written, Value | onnx.AttributeProto)


def _flattens(softmax: NodeValue) -> bool:
    return softmax.scope.opset_for(softmax.operator) < FIRST_SOFTMAX_OF_ONE_AXIS


@meaning_of.register
def _meaning_of(value: OnnxValue, name: str) -> Meaning:
    attrs = value.attrs
    if not isinstance(value, NodeValue):
        return Meaning() if name in attrs else Unknown()
    if not _is_plain(attrs.get(name)) or not (name in attrs or value.operator.is_open):
        return Unknown()
    if value.operator.domain:
        return Numbers() if isinstance(attrs.get(name), tuple) else Meaning()
    if "broadcast" in attrs:  # Its `axis` is where the second operand starts.
        return Meaning()
    if name in ("axis", "axes", "perm") or name.endswith("_axis"):
        return _meaning_of_axes(value, name)
    if value.op in _WEIGHTS or value.op in _POOLS:
        return _meaning_of_window(value, name)
    if value.op == "Slice":
        return _meaning_of_slice(value, name)
    if name in ELEMENT_TYPES:
        return ElementType()
    if name in _SCALARS:
        return Scalar()
    shape = value.operands[0].known_shape if value.operands else None
    match value.op, name:
        case "Split", "split":
            return _meaning_of_parts(value, shape)
        case "Reshape", "shape" if (sizes := static(shape)) and 0 not in sizes:
            return NewShape(sizes)
        case "ConstantOfShape", "value":
            return Inherited(np.float32(0))
    return Numbers() if isinstance(attrs.get(name), tuple) else Meaning()


def _meaning_of_axes(node: NodeValue, name: str) -> Meaning:
    op, x = node.op, node.operands[0]
    rank = node.rank if op in _AXES_OF_THE_RESULT else x.rank
    every = None if rank is None else tuple(range(rank))
    if op in SOFTMAXES and _flattens(node) and rank is None and node.attrs["axis"] != -1:
        return Unknown()
    if name == "perm":
        return Axes(rank, every and every[::-1])
    if name != "axes":
        return Axis(rank)
    if op == "Slice":
        count = _slice_count(node)
        return Axes(rank, None if count is None else tuple(range(count)))
    if op == "Squeeze":
        return AxisSet(rank, unit_axes(x))
    if op in ("CenterCropPad", "Pad", "Resize"):
        return Axes(rank, every)
    return AxisSet(rank, () if node.attrs.get("noop_with_empty_axes") else every)


def _slice_count(node: NodeValue) -> int | None:
    shape = static(node.operands[1].known_shape)
    return shape[0] if shape else None


def _meaning_of_slice(node: NodeValue, name: str) -> Meaning:
    count, shape = _slice_count(node), node.operands[0].known_shape
    if count is None:
        return Numbers()
    if name == "steps":
        return PerAxis(count, unstated=1)
    if shape is None or not all(_is_plain(node.attrs[each]) for each in ("axes", "steps")):
        return Numbers()
    sliced = zip(normalised(node, "axes"), normalised(node, "steps"), strict=False)
    return SliceBounds(tuple((shape[axis], step) for axis, step in sliced))


def _meaning_of_parts(split: NodeValue, shape: Shape | None) -> Meaning:
    axis = split.attrs["axis"]
    if shape is None or not isinstance(axis, int) or not isinstance(length := shape[axis], int):
        return Numbers()
    return Inherited(even_parts(length, split.attrs["num_outputs"]))


def even_parts(length: int, count: int) -> tuple[int, ...]:
    """The lengths into which Split cuts an axis when it is given none."""
    part = -(-length // count)
    return (*[part] * (count - 1), length - part * (count - 1))


def _window(node: NodeValue, attrs: Mapping[str, Any]) -> Any:
    if node.op in _WEIGHTS and (weights := static(node.operands[_WEIGHTS[node.op]].known_shape)):
        return weights[2:]
    return attrs["kernel_shape"] if isinstance(attrs["kernel_shape"], tuple) else None


def _meaning_of_window(node: NodeValue, name: str) -> Meaning:
    attrs = node.attrs
    window, rank = _window(node, attrs), node.operands[0].rank
    lists = [window, attrs.get("strides"), attrs.get("dilations")]
    counts = [len(each) for each in lists if isinstance(each, tuple)]
    count = rank - 2 if rank else next(iter(counts), None)
    if count is None:
        return Numbers() if isinstance(attrs[name], tuple) else Meaning()
    if name == "kernel_shape" and node.op in _WEIGHTS:
        return PerAxis(count, unstated=window)  # Its weights have the window too.
    if name in _PER_SPATIAL_AXIS:
        return PerAxis(count, unstated=_PER_SPATIAL_AXIS[name])
    is_explicit = attrs.get("auto_pad") in (None, "NOTSET") and not attrs.get("output_shape")
    pads = PerAxis(2 * count, unstated=0 if is_explicit else None, sides=2)
    if name == "auto_pad" and is_explicit and _is_plain(attrs["pads"]):
        own = pads.whole(attrs["pads"])
        return AutoPad(frozenset(x for x in _AUTOMATIC if _automatic_pads(node, attrs, x) == own))
    return pads if name == "pads" else Meaning()


def _automatic_pads(node: NodeValue, attrs: Mapping[str, Any], mode: str) -> Any:
    """The `pads` that an `auto_pad` stands for, if they are the same for every input."""
    window = _window(node, attrs) if node.op in _WEIGHTS or node.op in _POOLS else None
    if window is None or not all(map(_is_plain, attrs.values())):
        return None
    if attrs.get("ceil_mode") or attrs.get("output_shape"):
        return None
    if mode == "VALID":
        return (0,) * (2 * len(window))
    strides, dilations = (attrs.get(x) or (1,) * len(window) for x in ("strides", "dilations"))
    if node.op == "ConvTranspose" or (node.op in _POOLS and max(dilations) > 1):
        return None  # Runtimes do not agree on these.
    lengths, totals = (node.operands[0].known_shape or [None] * 99)[2:], []
    for length, size, stride, dilation in zip(lengths, window, strides, dilations, strict=False):
        if stride > 1 and not isinstance(length, int):
            return None
        last = length % stride or stride if isinstance(length, int) else 1
        totals.append((size - 1) * dilation + 1 - last)
    if min(totals) < 0:
        return None
    small, large = [each // 2 for each in totals], [each - each // 2 for each in totals]
    return (*small, *large) if mode == "SAME_UPPER" else (*large, *small)
