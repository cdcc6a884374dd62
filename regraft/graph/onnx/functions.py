"""The local functions of a model, and the nodes that call them."""

import graphlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import onnx

from regraft.graph.onnx.inference import graphs_in

Identity = tuple[str, str, str]
NodeTest = Callable[[onnx.NodeProto], bool]


def identity(function: onnx.FunctionProto) -> Identity:
    return function.domain, function.name, function.overload


def callee(node: onnx.NodeProto) -> Identity:
    return node.domain, node.op_type, node.overload


def nodes_in(*bodies: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes of these graphs or functions, and of the graphs within them."""
    return (node for body in bodies for graph in graphs_in(body) for node in graph.node)


def callers_first(functions: Iterable[onnx.FunctionProto]) -> list[onnx.FunctionProto]:
    known = {identity(each): each for each in functions}
    callees = {key: list(map(callee, nodes_in(function))) for key, function in known.items()}
    try:
        ordered = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError:
        raise ValueError("the ONNX model is not valid: a function calls itself") from None
    return [known[key] for key in reversed(ordered) if key in known]


def through_calls(model: onnx.ModelProto, test: NodeTest) -> NodeTest:
    """Extends `test` to the calls of functions that hold a node which passes it, at any depth."""
    holders: set[Identity] = set()

    def extended(node: onnx.NodeProto) -> bool:
        return test(node) or callee(node) in holders

    for function in reversed(callers_first(model.functions)):
        if any(map(extended, nodes_in(function))):
            holders.add(identity(function))
    return extended


def specialise_calls(model: onnx.ModelProto) -> None:
    """Points each call to a copy of its function that has the call's attributes put in."""
    known = {identity(each): each for each in callers_first(model.functions)}
    copies: dict[Hashable, onnx.FunctionProto] = {}
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph]
    while pending:
        for node in nodes_in(pending.pop()):
            if (function := known.get(callee(node))) is None:
                continue
            given = {each.name: each for each in (*function.attribute_proto, *node.attribute)}
            key = callee(node), *(each.SerializeToString() for each in given.values())
            if key not in copies:
                copies[key] = copy = model.functions.add()
                copy.CopyFrom(function)
                copy.overload = f"regraft_{len(copies)}"
                _bind_attributes(copy, given)
                pending.append(copy)
            node.overload = copies[key].overload


def _bind_attributes(
    function: onnx.FunctionProto, given: Mapping[str, onnx.AttributeProto]
) -> None:
    """Replaces each reference to an attribute by its value, or drops it if none is `given`."""
    for node in list(nodes_in(function)):
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
