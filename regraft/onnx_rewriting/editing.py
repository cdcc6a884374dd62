"""Changes a model in onnx-ir, and makes the same changes to its protobuf.

Serialising it afresh would lose what onnx-ir does not keep, and add the shapes it has inferred.
"""

import functools
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from regraft.frontends.errors import blaming
from regraft.frontends.onnx.values import all_nodes
from regraft.graph.onnx import inference
from regraft.graph.onnx.model_types import infer_types
from regraft.graph.onnx.writing import name_maker, remove_named
from regraft.onnx_rewriting.emit.terms import CONSTANT, EXISTING, Term, subterms
from regraft.onnx_rewriting.nodes import has_graphs


class Editor:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self.proto, self.model = proto, _deserialised(proto)
        self.protos = dict(zip(self.model.graphs(), inference.graphs_in(proto.graph), strict=True))
        """The protobuf of each graph. A graph comes before those within it."""
        self._nodes = {graph: list(graph) for graph in self.protos}
        self._initialisers = {graph: set(graph.initializers) for graph in self.protos}
        taken = {name for each in self.protos.values() for name in _names(each)}
        self.fresh_name = name_maker(taken.union(*(node.output for node in all_nodes(proto))))
        self._inner_names = functools.cache(lambda graph: _inner_names(self.protos[graph]))
        typed = inference.graphs_in(infer_types(proto).graph)
        for pair in zip(self.protos, typed, strict=True):
            _take_types(*pair)

    def replace(self, graph: ir.Graph, replacements: Mapping[ir.Value, Term]) -> None:
        """Replaces values, given in the order of their nodes. A replacement takes the old name."""
        made: dict[Term, ir.Value] = {}
        successors: dict[ir.Value, ir.Value] = {}
        for old, root in replacements.items():
            is_new = root not in made and root.op not in (EXISTING, CONSTANT)
            anchor = old.producer()
            assert anchor is not None
            for each in subterms(root):
                if each.op == EXISTING:
                    made[each] = successors.get(each["value"], each["value"])
                elif each not in made:
                    made[each] = self._made(graph, anchor, each, [made[x] for x in each.inputs])
            new = made[root]
            if not is_new and (old.is_graph_output() or self._is_hidden(new, old)):
                new, is_new = self._inserted(anchor, "Identity", [new], {}), True
            if is_new:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                if node := new.producer():
                    node.name, node.doc_string = anchor.name or node.name, anchor.doc_string
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            successors[old] = new
        self._sweep([*replacements, *successors.values()])

    def _is_hidden(self, new: ir.Value, old: ir.Value) -> bool:
        """Whether a graph that reads `old` from outside has a value of its own named like `new`."""
        if all(user.graph is old.graph for user in old.consumers()):
            return False
        return new.name in self._inner_names(old.graph)

    def _made(
        self, graph: ir.Graph, anchor: ir.Node, term: Term, inputs: list[ir.Value]
    ) -> ir.Value:
        if term.array is None:
            attrs = {name: _attribute(each) for name, each in term.attrs}
            return self._inserted(anchor, term.op, inputs, attrs)
        if self.model.ir_version < inference.FIRST_IR_WITH_DEFAULTS:
            return self._inserted(anchor, "Constant", [], {"value": _attribute(term)})
        name = self.fresh_name("constant")
        value = ir.val(name, const_value=ir.tensor(term.array, name=name))
        graph.register_initializer(value)
        return value

    def _inserted(
        self, anchor: ir.Node, op: str, inputs: list[ir.Value], attrs: dict[str, Any]
    ) -> ir.Value:
        node = ir.node(op, inputs, attrs, name=self.fresh_name(op))
        node.metadata_props.update(anchor.metadata_props)
        node.outputs[0].name = self.fresh_name(op.lower())
        anchor.prepend(node)
        return node.outputs[0]

    def _sweep(self, pending: list[ir.Value]) -> None:
        """Removes those of these values that nothing uses, and so on upstream."""
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is None:
                if value.is_initializer() and not (_is_used(value) or value.is_graph_input()):
                    assert value.graph is not None and value.name is not None
                    del value.graph.initializers[value.name]
            elif (
                node.graph is not None
                and not has_graphs(node)
                and not any(map(_is_used, node.outputs))
            ):
                pending += filter(None, node.inputs)
                node.graph.remove(node, safe=True)

    def write_back(self) -> None:
        """Brings the protobuf up to date. What has not changed is not even copied."""
        for graph, proto in self.protos.items():
            before = _defined(proto)
            _write_nodes(graph, proto, self._nodes[graph])
            old, new = self._initialisers[graph], set(graph.initializers)
            remove_named(proto.initializer, old - new)
            for name in sorted(new - old):
                tensor = graph.initializers[name].const_value
                assert tensor is not None
                proto.initializer.append(ir.serde.serialize_tensor(tensor))
            remove_named(proto.value_info, before - _defined(proto))


def _deserialised(proto: onnx.ModelProto) -> ir.Model:
    with blaming("the ONNX model is not valid"):
        try:
            return ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise cause from None


def _take_types(graph: ir.Graph, typed: onnx.GraphProto) -> None:
    stated = {each.name: each for each in (*typed.value_info, *typed.output, *typed.input)}
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.name in stated:
            ir.serde.deserialize_value_info_proto(stated[value.name], value)


def _defined(graph: onnx.GraphProto) -> set[str]:
    outputs = {name for node in graph.node for name in node.output}
    return outputs | {each.name for each in graph.initializer}


def _names(graph: onnx.GraphProto) -> set[str]:
    return _defined(graph) | {each.name for each in (*graph.node, *graph.input, *graph.value_info)}


def _inner_names(graph: onnx.GraphProto) -> set[str]:
    """The names that the graphs within `graph` define."""
    _, *inner = inference.graphs_in(graph)
    return {name for each in inner for name in (*_defined(each), *(x.name for x in each.input))}


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _attribute(value: Any) -> Any:
    is_tensor = isinstance(value, Term) and value.array is not None
    return ir.tensor(value.array) if is_tensor else value


def _write_nodes(graph: ir.Graph, proto: onnx.GraphProto, originals: list[ir.Node]) -> None:
    for place in reversed(range(len(originals))):
        if originals[place].graph is None:
            del proto.node[place]
    kept = set(originals)
    for place, node in enumerate(graph):
        inputs = ["" if each is None else each.name or "" for each in node.inputs]
        if node not in kept:
            proto.node.insert(place, ir.serde.serialize_node(node))
        elif proto.node[place].input != inputs:
            proto.node[place].input[:] = inputs
