"""One node as a value, in the form that its operator has in the newest opset."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from regraft.graph.conditions import Inexpressible
from regraft.graph.folding import fold
from regraft.graph.onnx.inference import MOST_SHOWN
from regraft.graph.onnx.meanings import settled
from regraft.graph.onnx.schemas import operator_of, plain_attribute
from regraft.graph.onnx.value import Constant, NodeValue, OnnxValue, Scope
from regraft.graph.value import ABSENT, INPUT, Value, plain
from regraft.ir.expressions import TUPLE_ITEM

_UNKNOWN = onnx.TypeProto()


class Node(NodeValue):
    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: Sequence[Value],
        scope: Scope,
        types: Sequence[onnx.TypeProto | None],
        uses_others: bool,
    ) -> None:
        """`uses_others` says whether any output after the first is needed."""
        self.proto, self.operator = proto, operator_of(proto.op_type, proto.domain)
        self.version = version = self.operator.version(scope.opset_for(self.operator))
        is_tuple = uses_others or not types or (version.gives_tuple if version else len(types) > 1)
        name = next(filter(None, proto.output), proto.name)
        super().__init__(self.operator.name, inputs, scope, None if is_tuple else types[0], name)
        self.fields = types if is_tuple else None
        self.wired, self.operand_count = range(len(inputs)), len(inputs)
        if self.operator.parameters and version:
            self._rearrange(self._parameters())
        while self.operand_count and self.inputs[self.operand_count - 1].op == ABSENT:
            self.operand_count -= 1

    def _rearrange(self, operands: list[Value]) -> None:
        if operands[: len(self.inputs)] != self.inputs:
            inputs = [*operands, *(each for each in self.inputs if each not in operands)]
            self.wired, self.inputs = list(map(inputs.index, self.inputs)), inputs
        else:
            self.inputs = operands
        self.operand_count = len(operands)

    def _parameters(self) -> list[Value]:
        """The operands, with a constant for each that this version has as an attribute."""
        assert self.version is not None
        operands = self.inputs[:1]
        for name in self.operator.parameters:
            if (at := self.version.positions.get(name)) is not None:
                operands.append(self.inputs[at] if at < len(self.inputs) else absent(self.scope))
            else:
                operands.append(self._as_operand(name))
        return _padding_every_axis(*operands) if self.op == "Pad" else operands

    def _as_operand(self, name: str) -> Value:
        assert self.version is not None
        item = self._written.get(name)
        if item is None and self.version.implied[name] != self.operator.defaults.get(name):
            item = self.version.implied[name]
        if item is None:
            return absent(self.scope)
        if isinstance(item, onnx.AttributeProto):
            return OnnxValue(INPUT, (), self.scope, None, "")
        array = np.asarray([item] if name == "k" else item)
        is_element = name in ("min", "max", "constant_value") and self.inputs[0].dtype
        dtype = "float32" if array.dtype.kind == "f" and array.size else "int64"
        with np.errstate(over="ignore"):
            return Constant(array.astype(self.inputs[0].dtype if is_element else dtype), self.scope)

    @cached_property
    def _written(self) -> dict[str, Any]:
        own = self.version.attributes if self.version else {}
        renamed = {each.name: name for name, each in own.items()} if self.op == "Pad" else {}
        return {renamed.get(x.name, x.name): plain_attribute(x) for x in self.proto.attribute}

    @property
    def stated_attrs(self) -> Mapping[str, Any]:
        return self._written

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """Every attribute, with defaults filled in. A parameter that is no constant is a value."""
        attrs = {**(self.version.implied if self.version else {}), **self._written}
        for name, operand in zip(self.operator.parameters, self.operands[1:], strict=False):
            if operand.op != ABSENT:
                attrs[name] = _elements(operand)
        return settled(self, attrs)


def absent(scope: Scope) -> OnnxValue:
    return OnnxValue(ABSENT, (), scope, None, "")


def output_of(node: NodeValue, index: int, name: str = "") -> OnnxValue:
    item = OnnxValue(TUPLE_ITEM, [node], node.scope, (node.fields or ())[index], name)
    item.attrs = {"index": index}
    return item


def _elements(operand: Value) -> Any:
    with contextlib.suppress(Inexpressible):
        if (array := fold(operand)) is not None:
            return plain(array, operand.scope)
    return operand


def _padding_every_axis(x: Value, pads: Value, fill: Value, axes: Value) -> list[Value]:
    """The operands of a Pad, without `axes` if `pads` can say the same alone."""
    if axes.op != ABSENT and x.rank is not None and isinstance(x.scope, Scope):
        amounts, places = _elements(pads), _elements(axes)
        if isinstance(amounts, tuple) and isinstance(places, tuple):
            every = np.zeros((2, x.rank), "int64")
            every[:, places] = np.reshape(amounts, (2, -1))
            return [x, Constant(every.ravel(), x.scope), fill, absent(x.scope)]
    return [x, pads, fill, axes]


def inferred(
    proto: onnx.NodeProto, inputs: Sequence[Value], scope: Scope
) -> list[onnx.TypeProto | None]:
    """The types of a node's outputs, where they follow. onnx's errors say if it is invalid."""
    operator = operator_of(proto.op_type, proto.domain)
    schema = operator.schema(scope.opset_for(operator))
    given = {name: x for name, x in zip(proto.input, inputs, strict=True) if name}
    # An attribute that is left to a function's caller may decide a shape, unless it is a float.
    is_open = any(
        x.type == x.GRAPH or (x.ref_attr_name and x.type != x.FLOAT) for x in proto.attribute
    )
    types = {name: x.type for name, x in given.items() if isinstance(x, OnnxValue) and x.type}
    if schema is None or is_open or len(types) < len(given) or _UNKNOWN in types.values():
        return [None] * len(proto.output)
    shown = {
        name: x for name, x in given.items() if isinstance(x, Constant) and _is_shown(x, proto)
    }
    key = (
        proto.SerializeToString(),
        *(each.SerializeToString() for each in types.values()),
        *((name, each.array.tobytes()) for name, each in shown.items()),
    )
    if key not in scope.inferred:
        data = {name: each.tensor(name) for name, each in shown.items()}
        opsets = [helper.make_opsetid(*each) for each in scope.opsets.items()]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, opsets)
        scope.inferred[key] = [
            x if (x := found.get(name)) != _UNKNOWN else None for name in proto.output
        ]
    return scope.inferred[key]


def _is_shown(constant: Constant, user: onnx.NodeProto) -> bool:
    """Whether the elements may decide a shape."""
    is_size = constant.dtype.startswith("int") or user.op_type in ("Range", "Resize", "Upsample")
    return is_size and not constant.is_external and constant.size <= MOST_SHOWN
