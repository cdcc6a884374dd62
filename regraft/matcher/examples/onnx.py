"""An ONNX model as the pattern or the replacement of a rule by example."""

from collections.abc import Callable
from typing import Any

import onnx

from regraft.graph.attributes import meaning_of
from regraft.graph.graph import in_order
from regraft.graph.onnx.building.build import node
from regraft.graph.onnx.building.operands import constant
from regraft.graph.onnx.graph import names_of
from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.value import NodeValue
from regraft.graph.value import ABSENT, INPUT, Value
from regraft.matcher.engine.calls import Call
from regraft.matcher.pattern import Pattern
from regraft.matcher.vocabulary import capture, is_const
from regraft.tvm_helpers.expressions import TUPLE_ITEM


class OnnxExample:
    def __init__(self, model: onnx.ModelProto) -> None:
        (_, graph), *functions = graphs_of_model(model)
        if functions or graph.inner:
            raise ValueError("an example has no branches, loops or functions")
        self.name, self.results = model.graph.name, graph.result.inputs
        self.parameters = names_of(model.graph.input)
        self.types = [
            onnx.helper.printable_type(x.type) if x.type.HasField("tensor_type") else str(x.type)
            for x in model.graph.input
        ]

    def pattern_for(self, value: Value, visit: Callable[[Value], Pattern]) -> Pattern | None:
        """The pattern for one of its values. `visit` gives that for an operand."""
        if value.op == ABSENT:
            return None
        if value.op == TUPLE_ITEM:
            return visit(value.inputs[0])[value.attrs["index"]]
        if isinstance(value, NodeValue):
            return Pattern(Call(value.operator))(*map(visit, _tensors(value)), **_attrs(value))
        leaf = capture(value.name) if value.op == INPUT else is_const(value.array)
        if (shape := value.known_shape) is not None:
            leaf = leaf.has_shape([n if isinstance(n, int) else capture(str(n)) for n in shape])
        return leaf.has_dtype(value.dtype) if value.dtype else leaf

    def instantiate(self, /, *arguments: Value) -> list[Value]:
        """Builds its results on `arguments`."""
        given = dict(zip(self.parameters, arguments, strict=True))
        made: dict[Value, Any] = {}
        for value in in_order(self.results, skip=lambda _: False):
            made[value] = given[value.name] if value.op == INPUT else _rebuilt(value, made)
        return [made[each] for each in self.results]


def _tensors(value: NodeValue) -> list[Value]:
    """The operands up to the last that is not read as an attribute."""
    names = dict(enumerate(value.operator.parameters, 1))
    count = len(value.operands)
    while count - 1 in names and meaning_of(value, names[count - 1]).is_known:
        count -= 1
    return value.operands[:count]


def _attrs(value: NodeValue) -> dict[str, Any]:
    taken = value.operator.parameters[: len(_tensors(value)) - 1]
    return {name: each for name, each in value.attrs.items() if name not in taken}


def _rebuilt(value: Value, made: dict[Value, Any]) -> Any:
    if value.op == TUPLE_ITEM:
        return made[value.inputs[0]][value.attrs["index"]]
    if isinstance(value, NodeValue):
        count = len(value.fields) if value.is_tuple else None
        return node(value.operator, *map(made.get, _tensors(value)), outputs=count, **_attrs(value))
    return None if value.op == ABSENT else constant(value.array)
