"""One node as a value, in the form that its operator has in the newest opset."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from regraft.graph.conditions import Inexpressible
from regraft.graph.folding import fold
from regraft.graph.onnx.inference import MOST_SHOWN, output_types
from regraft.graph.onnx.meanings import in_normal_form
from regraft.graph.onnx.schemas import stated_attributes
from regraft.graph.onnx.types import UNKNOWN, Scope, Type
from regraft.graph.onnx.value import Absent, Constant, NodeValue, OnnxValue
from regraft.graph.value import ABSENT, INPUT, Value, plain


class Node(NodeValue):
    _attrs: Mapping[str, Any] | None = None
    _stated: Mapping[str, Any] | None = None

    def __init__(
        self,
        proto: onnx.NodeProto,
        inputs: list[Value],
        scope: Scope,
        types: Sequence[Type],
        uses_others: bool,
    ) -> None:
        """`uses_others` says whether any output after the first is needed."""
        operator, version = scope.definition(proto.op_type, proto.domain)
        self.proto, self.operator, self.version, self.fields = proto, operator, version, types
        if uses_others or not types or (version.gives_tuple if version else len(types) > 1):
            self.is_tuple = True
        super().__init__(operator.name, inputs, scope, UNKNOWN if self.is_tuple else types[0])
        if operator.parameters and version:
            self._take_operands(self._with_parameters())
        elif inputs and inputs[-1].op == ABSENT:
            self._take_operands(list(inputs))

    def _take_operands(self, operands: list[Value]) -> None:
        while operands and operands[-1].op == ABSENT:
            operands.pop()
        if operands != self.inputs:
            inputs = [*operands, *(each for each in self.inputs if each not in operands)]
            self.argument_places, self.inputs = list(map(inputs.index, self.inputs)), inputs
            self.operand_count = len(operands)

    def capture(self, outer: Mapping[str, Value]) -> None:
        """Adds the values that the node's graphs read from outside."""
        count = len(self.inputs)
        self.argument_places = self.argument_places or range(count)
        self.operand_count = len(self.operands)
        self.captured = {name: count + at for at, name in enumerate(outer)}
        self.inputs += outer.values()

    def _with_parameters(self) -> list[Value]:
        """The operands, with a constant for each that this version has as an attribute."""
        assert self.version is not None
        operands = self.inputs[:1]
        for name in self.operator.parameters:
            if (at := self.version.positions.get(name)) is not None:
                operands.append(self.inputs[at] if at < len(self.inputs) else Absent(self.scope))
            else:
                operands.append(self._as_operand(name))
        return _padding_every_axis(*operands) if self.op == "Pad" else operands

    def _as_operand(self, name: str) -> Value:
        assert self.version is not None
        item = self.stated.get(
            name, self.version.implied[name] if name in self.version.unusual else None
        )
        if item is None:
            return Absent(self.scope)
        if isinstance(item, onnx.AttributeProto):
            return OnnxValue(INPUT, [], self.scope)
        array = np.asarray([item] if name == "k" else item)
        is_element = name in ("min", "max", "constant_value") and self.inputs[0].dtype
        dtype = "float32" if array.dtype.kind == "f" and array.size else "int64"
        with np.errstate(over="ignore"):
            return Constant(array.astype(self.inputs[0].dtype if is_element else dtype), self.scope)

    @property
    def stated(self) -> Mapping[str, Any]:
        if self._stated is None:
            self._stated = stated_attributes(self.proto)
        return self._stated

    @property
    def unusual_attrs(self) -> Collection[str]:
        if not (
            self.proto.attribute
            or self.operator.parameters
            or (self.version and self.version.unusual)
        ):
            return ()
        names = {*self.stated, *(self.version.unusual if self.version else ())}
        names.update(self.operator.parameters[: len(self.operands) - 1])
        return names | {"pads"} if names & {"auto_pad", "output_shape"} and self.version else names

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Every attribute, with defaults filled in. A parameter that is no constant is a value."""
        if self._attrs is None:
            attrs = {**(self.version.implied if self.version else {}), **self.stated}
            for name, operand in zip(self.operator.parameters, self.operands[1:], strict=False):
                if operand.op != ABSENT:
                    attrs[name] = _elements(operand)
            self._attrs = in_normal_form(self, attrs)
        return self._attrs

    def forget_attrs(self) -> None:
        self._attrs = None


def _elements(operand: Value) -> Any:
    try:
        array = operand.array if isinstance(operand, Constant) else fold(operand)
    except Inexpressible:
        return operand
    if array is None:
        return operand
    return tuple(array.tolist()) if array.ndim == 1 else plain(array, operand.scope)


def _padding_every_axis(x: Value, pads: Value, fill: Value, axes: Value) -> list[Value]:
    """The operands of a Pad, without `axes` if `pads` can say the same alone."""
    if axes.op != ABSENT and x.rank is not None and isinstance(x.scope, Scope):
        amounts, places = _elements(pads), _elements(axes)
        if isinstance(amounts, tuple) and isinstance(places, tuple):
            every = np.zeros((2, x.rank), "int64")
            every[:, places] = np.reshape(amounts, (2, -1))
            return [x, Constant(every.ravel(), x.scope), fill]
    return [x, pads, fill, axes]


def inferred(proto: onnx.NodeProto, inputs: Sequence[Any], scope: Scope) -> Sequence[Type]:
    """Infers the types of a node's outputs. Raises onnx's own errors if the node is invalid."""
    reads_floats = proto.op_type in ("Range", "Resize", "Upsample")
    shown = [x for x in inputs if isinstance(x, Constant) and _may_be_sizes(x, reads_floats)]
    key = proto.SerializeToString(), *[x.type for x in inputs], *[x.array.tobytes() for x in shown]
    key += tuple(map(inputs.index, shown))
    if key not in scope.memo:
        scope.memo[key] = _infer(proto, inputs, shown, scope)
    return scope.memo[key]  # type: ignore[no-any-return]


def _infer(
    proto: onnx.NodeProto, inputs: Sequence[OnnxValue], shown: Sequence[Constant], scope: Scope
) -> list[Type]:
    _, version = scope.definition(proto.op_type, proto.domain)
    given = {name: x for name, x in zip(proto.input, inputs, strict=True) if name}
    is_typed = all(x.type.is_known for x in given.values())
    if version is None or not is_typed or any(map(_hides_shapes, proto.attribute)):
        return [UNKNOWN] * len(proto.output)
    types = {name: x.type.proto for name, x in given.items()}
    data = {
        name: x.tensor(name) for name, x in given.items() if isinstance(x, Constant) and x in shown
    }
    found = output_types(version.schema, proto, types, data, scope.opsets)
    return [scope.type(found[name]) if name in found else UNKNOWN for name in proto.output]


def _hides_shapes(attribute: onnx.AttributeProto) -> bool:
    """Whether a shape may depend on it unseen: a graph, or a caller's attribute but a float."""
    is_open = bool(attribute.ref_attr_name) and attribute.type != attribute.FLOAT
    return is_open or attribute.type == attribute.GRAPH


def _may_be_sizes(constant: Constant, reads_floats: bool) -> bool:
    is_size = reads_floats or constant.dtype.startswith("int")
    return is_size and not constant.is_external and constant.size <= MOST_SHOWN
