"""The changes between opsets that onnx's converter gets wrong, for some inputs or for all."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from regraft.frontends.errors import ModelError
from regraft.graph.onnx.meanings import FIRST_SOFTMAX_OF_ONE_AXIS, SOFTMAXES
from regraft.graph.onnx.writing import NameMaker
from regraft.onnx_rewriting.nodes import constant_array


class Upgrade:
    """Collects the nodes that compute in `opset` what `node` did. The last has its outputs."""

    def __init__(
        self, node: onnx.NodeProto, opset: int, values: Mapping[str, ir.Value], fresh: NameMaker
    ) -> None:
        self.node, self.opset, self.values, self._fresh = node, opset, values, fresh
        self.attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.x = values.get(node.input[0]) or ir.Value()
        self.nodes: list[onnx.NodeProto] = []

    def emit(self, op: str, *inputs: str, **attrs: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := self._fresh("opset")], **attrs))
        return name

    def constant(self, data: Any, dtype: Any = "int64") -> str:
        return self.emit("Constant", value=numpy_helper.from_array(np.asarray(data, dtype)))

    def element(self, number: float) -> str:
        """A scalar of the first input's type."""
        if self.x.dtype is not None:
            with np.errstate(over="ignore"):
                return self.constant(number, self.x.dtype.numpy())
        return self.emit("CastLike", self.constant(number, "float32"), self.node.input[0])


def _resize(u: Upgrade) -> None:
    """Before opset 11, position i reads i / scale, rounded up where an axis shrinks."""
    x, mode = u.node.input[0], u.attrs.get("mode", b"nearest")
    is_stated = "scales" in u.attrs
    scales = u.constant(u.attrs["scales"], "float32") if is_stated else u.node.input[1]
    known = np.ones(1) if u.node.op_type == "Upsample" else constant_array(u.values.get(scales))
    if mode != b"nearest" or (known is not None and known.min() >= 1):
        steps = {"floor": scales}
    elif known is not None and known.max() <= 1:
        steps = {"ceil": scales}
    else:
        one = u.constant(1, "float32")
        steps = {"ceil": u.emit("Min", scales, one), "floor": u.emit("Max", scales, one)}
    region = u.constant([], "float32") if u.opset < 13 else ""
    attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    for rounding, factors in steps.items():
        x = u.emit("Resize", x, region, factors, nearest_mode=rounding, **attrs)


def _softmax(u: Upgrade) -> None:
    """Before opset 13, these work on all the axes from `axis` on, as one."""
    x, axis = u.node.input[0], u.attrs.get("axis", 1)
    if axis == -1 or (u.x.shape is not None and axis == len(u.x.shape) - 1):
        u.emit(u.node.op_type, x, axis=axis)
        return
    rows = u.emit(u.node.op_type, u.emit("Flatten", x, axis=axis), axis=-1)
    u.emit("Reshape", rows, u.emit("Shape", x), allowzero=1 if u.opset >= 14 else None)


def _group_normalization(u: Upgrade) -> None:
    """Before opset 21, the scale and the bias have an element for each group, not each channel."""
    x, *weights = u.node.input
    channels = u.emit("Shape", x, start=1, end=2)
    width = u.emit("Div", channels, u.constant([u.attrs["num_groups"]]))
    columns = [u.emit("Unsqueeze", each, u.constant([1])) for each in weights]
    spread = [u.emit("Reshape", u.emit("Expand", each, width), channels) for each in columns]
    stash_type = onnx.TensorProto.DOUBLE if u.x.dtype == ir.DataType.DOUBLE else None
    u.emit("GroupNormalization", x, *spread, stash_type=stash_type, **u.attrs)


def _clip(u: Upgrade) -> None:
    bounds = [u.element(u.attrs[name]) if name in u.attrs else "" for name in ("min", "max")]
    u.emit("Clip", u.node.input[0], *bounds)


def _pad(u: Upgrade) -> None:
    pads = u.constant(u.attrs.get("pads", u.attrs.get("paddings")))
    fill = [u.element(u.attrs["value"])] if "value" in u.attrs else []
    u.emit("Pad", u.node.input[0], pads, *fill, mode=u.attrs.get("mode"))


def _scan(u: Upgrade) -> None:
    raise ModelError("after opset 8, Scan has no axis for the batch")


UPGRADES: dict[str, tuple[int, Callable[[Upgrade], None]]] = {
    **dict.fromkeys(("Resize", "Upsample"), (11, _resize)),
    **dict.fromkeys(SOFTMAXES, (FIRST_SOFTMAX_OF_ONE_AXIS, _softmax)),
    "Clip": (11, _clip),
    "GroupNormalization": (21, _group_normalization),
    "Pad": (11, _pad),
    "Scan": (9, _scan),
}
"""For each operator, the opset that changed it, and how to write an earlier node after that."""
