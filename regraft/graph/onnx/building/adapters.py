"""Adapts a new node to an older opset, where that takes more than moving an input."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from regraft.graph.attributes import PerAxis
from regraft.graph.conditions import Inexpressible
from regraft.graph.onnx.meanings import (
    FIRST_SOFTMAX_OF_ONE_AXIS,
    OLD_GRID_MODES,
    SOFTMAXES,
    even_parts,
)
from regraft.graph.onnx.schemas import OnnxOperator, Version
from regraft.graph.sizes import SizeContext
from regraft.graph.value import Value, plain

_FIRST_WITH_NEGATIVE_AXES = 11
_BEYOND_THE_END = 2**63 - 1


@dataclass
class NodeRequest:
    """A node to be built, with its parameters among its attributes."""

    operator: OnnxOperator
    opset: int
    present: Sequence[bool]
    """Which of the tensors are given."""
    shape: Any
    """The shape of the first tensor."""
    attrs: dict[str, Any]
    count: int | None
    """The number of outputs."""
    later: dict[int, Any] = field(default_factory=dict)
    """The inputs after the tensors, by position."""

    @property
    def version(self) -> Version:
        version = self.operator.version(self.opset)
        # GroupNormalization was deprecated in hindsight, and models have it.
        is_gone = version and version.schema.deprecated and version is self.operator.versions[0]
        if version is None or is_gone:
            raise Inexpressible(f"opset {self.opset} has no {self.operator.name}")
        return version

    def listed(self, name: str) -> tuple[Any, ...] | None:
        """The elements of an attribute, unless it is not given or is a value."""
        item = plain(self.attrs.get(name), SizeContext())
        if item is None or isinstance(item, Value | onnx.AttributeProto):
            return None
        return item if isinstance(item, tuple) else (item,)


def adapt(call: NodeRequest) -> None:
    if call.operator.domain:
        return
    op = call.operator.name
    if "strides" in call.operator.attributes and call.shape is not None:
        _expand_window(call)
    if op == "Transpose" or call.opset < _FIRST_WITH_NEGATIVE_AXES:
        _count_axes_from_the_front(call)
    if adapter := _ADAPTERS.get(op):
        adapter(call)


def _expand_window(call: NodeRequest) -> None:
    count = len(call.shape) - 2
    for name in ("dilations", "kernel_shape", "output_padding", "strides", "pads"):
        if numbers := call.listed(name):
            sides = 2 if name == "pads" else 1
            call.attrs[name] = PerAxis(sides * count, sides=sides).whole(numbers)
    if call.attrs.get("auto_pad", "NOTSET") != "NOTSET" and "pads" in call.attrs:
        raise TypeError(f"{call.operator.name} takes pads or an auto_pad, not both")


def _count_axes_from_the_front(call: NodeRequest) -> None:
    for name in ("axis", "axes", "perm"):
        if (axes := call.listed(name)) and min(axes) < 0:
            if call.shape is None:
                raise Inexpressible(f"in opset {call.opset}, a negative {name} needs a known rank")
            rank = len(call.shape) + len(axes) * (call.operator.name == "Unsqueeze")
            call.attrs[name] = tuple(axis + rank * (axis < 0) for axis in axes)


def _softmax(call: NodeRequest) -> None:
    axes = call.listed("axis") or (call.attrs.get("axis", -1),)
    if call.opset >= FIRST_SOFTMAX_OF_ONE_AXIS:
        return
    if axes != (-1,) and (call.shape is None or axes != _from(axes[0], len(call.shape))):
        raise Inexpressible(f"in opset {call.opset}, {call.operator.name} runs to the last axis")
    call.attrs["axis"] = axes[0]


def _from(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(axis, rank if axis >= 0 else 0)) if isinstance(axis, int) else ()


def _grid_sample(call: NodeRequest) -> None:
    if call.version.implied["mode"] == OLD_GRID_MODES["linear"]:
        mode = call.attrs.get("mode", "linear")
        call.attrs["mode"] = OLD_GRID_MODES.get(mode, mode)


def _split(call: NodeRequest) -> None:
    parts, asked = call.attrs.get("split"), call.attrs.pop("num_outputs", None)
    if isinstance(parts, Value):
        length = (parts.known_shape or [None])[0]
        call.count = call.count or asked or (length if isinstance(length, int) else None)
    else:
        call.count = len(call.listed("split") or ()) or call.count or asked
    if not call.count:
        raise TypeError("Split needs `split`, `num_outputs` or `outputs`")
    if parts is None and "num_outputs" in call.version.attributes:
        call.attrs["num_outputs"] = call.count
    elif parts is None and call.shape is not None:
        (axis,) = call.listed("axis") or (0,)
        if isinstance(length := call.shape[axis], int) and length % call.count:
            call.attrs["split"] = even_parts(length, call.count)


def _slice(call: NodeRequest) -> None:
    """An end that is the symbolic length of its axis needs no nodes to compute it."""
    ends, axes = call.listed("ends"), call.listed("axes")
    if ends and call.shape is not None and (axes or "axes" not in call.attrs):
        lengths = (call.shape[axis] for axis in axes or range(len(ends)))
        call.attrs["ends"] = [
            _BEYOND_THE_END if not isinstance(end, int) and end == length else end
            for end, length in zip(ends, lengths, strict=True)
        ]
    if ends and (steps := call.listed("steps")) and len(steps) == 1:
        call.attrs["steps"] = steps * len(ends)


def _pad(call: NodeRequest) -> None:
    pads, axes = call.listed("pads"), call.listed("axes")
    if "axes" not in call.version.positions and pads and axes and call.shape is not None:
        every = np.zeros((2, len(call.shape)), "int64")
        every[:, call.attrs.pop("axes")] = np.reshape(pads, (2, -1))
        call.attrs["pads"] = every.ravel()


def _resize(call: NodeRequest) -> None:
    if call.shape is not None and call.listed("axes") == tuple(range(len(call.shape))):
        del call.attrs["axes"]
    for name in ("roi", "scales") if call.version.schema.since_version == 11 else ():
        call.attrs.setdefault(name, np.zeros(0, "float32"))


def _gemm(call: NodeRequest) -> None:
    if call.version.schema.min_input == 3 and len(call.present) == 2:
        call.later[2] = [0]


_ADAPTERS = {
    **dict.fromkeys(SOFTMAXES, _softmax),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
}
