"""A rule by example, on ONNX's operators: a model to look for, and one to put in its place."""

from typing import Any

import onnx

from regraft.graph.attributes import meaning_of
from regraft.graph.graph import in_order
from regraft.graph.onnx.build import node
from regraft.graph.onnx.graph import OnnxGraph, names_of
from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.operands import constant
from regraft.graph.onnx.value import NodeValue
from regraft.graph.value import ABSENT, INPUT, Value
from regraft.matcher.engine.calls import Call
from regraft.matcher.pattern import Pattern
from regraft.matcher.rules import Rule, rule
from regraft.matcher.vocabulary import capture, is_const, together
from regraft.tvm_helpers.expressions import CONSTANT, TUPLE_ITEM


def by_onnx_example(before: onnx.ModelProto, after: onnx.ModelProto) -> Rule:
    old, new = _graph_of(before), _graph_of(after)
    names, own_names = names_of(before.graph.input), names_of(after.graph.input)
    if [x.type for x in before.graph.input] != [x.type for x in after.graph.input]:
        raise ValueError(f"the examples take different inputs: {names} and {own_names}")
    if any(root.op in (INPUT, CONSTANT) for root in old.result.inputs):
        raise ValueError("an example to look for has to compute each of its results")
    if unused := [name for name in names if name not in old.named]:
        raise ValueError(f"the example does not use {unused[0]!r}, so nothing would match it")
    patterns: dict[Value, Any] = {}
    for value in in_order(old.result.inputs, skip=lambda _: False):
        patterns[value] = _pattern_of(value, [patterns[each] for each in value.operands])
    first, *others = (patterns[each] for each in old.result.inputs)

    def replace(**captures: Any) -> list[Value]:
        given = {own: captures[name] for own, name in zip(own_names, names, strict=True)}
        made: dict[Value, Any] = {}
        for value in in_order(new.result.inputs, skip=lambda _: False):
            is_given = value.op == INPUT
            made[value] = given[value.name] if is_given else _like(value, made)
        return [made[each] for each in new.result.inputs]

    replace.__name__ = after.graph.name
    replace.__doc__ = f"{before.graph.name} -> {after.graph.name}"
    return rule(together(first, *others) if others else first)(replace)


def _graph_of(model: onnx.ModelProto) -> OnnxGraph:
    (_, graph), *functions = graphs_of_model(model)
    if functions or graph.inner:
        raise ValueError("an example has no branches, loops or functions")
    return graph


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


def _pattern_of(value: Value, operands: list[Any]) -> Pattern | None:
    if value.op == ABSENT:
        return None
    if value.op == TUPLE_ITEM:
        return operands[0][value.attrs["index"]]  # type: ignore[no-any-return]
    if isinstance(value, NodeValue):
        return Pattern(Call(value.operator))(*operands[: len(_tensors(value))], **_attrs(value))
    leaf = capture(value.name) if value.op == INPUT else is_const(value.array)
    if value.known_shape is not None:
        leaf = leaf.has_shape([n if isinstance(n, int) else capture(str(n)) for n in value.shape])
    return leaf.has_dtype(value.dtype) if value.dtype else leaf


def _like(value: Value, made: dict[Value, Any]) -> Any:
    if value.op == TUPLE_ITEM:
        return made[value.inputs[0]][value.attrs["index"]]
    if isinstance(value, NodeValue):
        count = len(value.fields) if value.is_tuple else None
        return node(value.operator, *map(made.get, _tensors(value)), outputs=count, **_attrs(value))
    return None if value.op == ABSENT else constant(value.array)
