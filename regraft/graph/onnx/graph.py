"""One ONNX graph or function body, read from its protobuf."""

import contextlib
import graphlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from regraft.graph.folding import Array
from regraft.graph.graph import ValueGraph
from regraft.graph.onnx import folding, inference  # noqa: F401  (`folding` extends `fold`)
from regraft.graph.onnx.nodes import Node, inferred
from regraft.graph.onnx.schemas import plain_attribute, standard
from regraft.graph.onnx.types import UNKNOWN, Scope, Type
from regraft.graph.onnx.value import Absent, Constant, NodeValue, OnnxValue, Output
from regraft.graph.value import INPUT, RETURN, Value
from regraft.tvm_helpers.expressions import CONSTANT

Body = onnx.GraphProto | onnx.FunctionProto


class _NamedNode(NamedTuple):
    """A node with its names in Python's lists, which are far quicker to read than protobuf's."""

    at: int
    proto: onnx.NodeProto
    inputs: list[str]
    outputs: list[str]


class OnnxGraph(ValueGraph):
    """The values of one graph. One that it reads from an outer graph is an input or a constant.

    `typed` is the same graph after shape inference. Without it, types are inferred node by node,
    from those of the inputs that are `given`. `defaults` are initialisers that are no constants.
    Unless it `trusts_stated`, the types that the graph and those within it state are ignored.
    """

    def __init__(
        self,
        proto: Body,
        scope: Scope,
        typed: onnx.GraphProto | None,
        outer: "OnnxGraph | None" = None,
        given: Mapping[str, Type] | None = None,
        defaults: Container[str] = (),
        trusts_stated: bool = True,
    ) -> None:
        super().__init__()
        self.proto, self.scope, self._outer, self._typed = proto, scope, outer, typed
        self.inner: dict[Value, list[OnnxGraph]] = {}
        """The graphs of each node that has any."""
        self.named: dict[str, OnnxValue] = {}
        self.borrowed: dict[str, OnnxValue] = {}
        """What it reads from the graphs around it."""
        self._trusts_stated = trusts_stated
        self._types = {**(given or {}), **(_stated(typed or proto, scope) if trusts_stated else {})}
        stored = proto.initializer if isinstance(proto, onnx.GraphProto) else ()
        self._stored = {name: x for x in stored if (name := x.name) not in defaults}
        self._inputs = _input_names(proto)
        self._needed: set[str] | None = None
        rows = [_NamedNode(at, x, x.input[:], x.output[:]) for at, x in enumerate(proto.node)]
        self.own_names = {*self._inputs, *self._stored, *[x for row in rows for x in row.outputs]}
        for slot, row in enumerate(_in_dependency_order(rows)):
            self._read_node(row, slot)
        self.result = self._add(
            OnnxValue(RETURN, list(map(self._leaf, names_of(proto.output))), scope)
        )
        for value in self._values:
            if not value.readers:
                value.is_kept = True

    def _leaf(self, name: str) -> OnnxValue:
        if value := self.named.get(name):
            return value
        if not name:
            return self._add(Absent(self.scope))
        if name in self._stored:
            value = Constant(self._stored[name], self.scope, name)
        elif name in self._inputs:
            value = OnnxValue(INPUT, [], self.scope, self._types.get(name, UNKNOWN), name)
        elif self._outer is None:
            raise ValueError(f"the ONNX model is not valid: nothing defines {name!r}")
        elif isinstance(outside := self._outer._leaf(name), Constant):
            value = self.borrowed[name] = Constant(outside.data, self.scope, name)
        else:
            value = self.borrowed[name] = OnnxValue(INPUT, [], self.scope, outside.type, name)
        self.named[name] = self._add(value)
        return value

    def _read_node(self, row: _NamedNode, slot: int) -> None:
        _, proto, inputs, outputs = row
        value: OnnxValue
        if not inputs and (data := _constant_in(proto)) is not None:
            value = Constant(data, self.scope)
            value.node = proto
        else:
            value = self._node(row)
        value.name, value.slot, value.level = outputs[0] if outputs else "", slot, slot + 1
        self._add(value)
        if not value.is_tuple:
            self.named[value.name] = value
        for index, name in enumerate(outputs) if value.is_tuple else ():
            if isinstance(value, Node) and self._is_needed(name):
                self.named[name] = item = self._add(Output(value, index, name))
                item.slot = slot

    def _node(self, row: _NamedNode) -> Node:
        operands: list[Value] = [self._leaf(name) for name in row.inputs]
        types = [self._types.get(name, UNKNOWN) for name in row.outputs]
        if self._typed is None and UNKNOWN in types:
            with contextlib.suppress(*inference.INVALID):
                pairs = zip(types, inferred(row.proto, operands, self.scope), strict=True)
                types = [stated if stated.is_known else found for stated, found in pairs]
        uses_others = len(types) > 1 and any(map(self._is_needed, row.outputs[1:]))
        node = Node(row.proto, operands, self.scope, types, uses_others)
        node.original_names = row.inputs, row.outputs
        for each in node.inputs if node.argument_places else ():
            if not each.is_live:
                self._add(each)
        if node.operator.may_have_graphs and (bodies := inference.subgraphs(row.proto)):
            self._read_bodies(node, bodies, row.at)
        return node

    def _is_needed(self, name: str) -> bool:
        if self._needed is None:
            self._needed = _names_read(self.proto)
        return name in self._needed

    def _read_bodies(self, node: Node, bodies: Sequence[onnx.GraphProto], at: int) -> None:
        typed = inference.subgraphs(self._typed.node[at]) if self._typed else [None] * len(bodies)
        pairs = zip(bodies, typed, strict=True)
        self.inner[node] = [
            OnnxGraph(body, self.scope, types, self, trusts_stated=self._trusts_stated)
            for body, types in pairs
        ]
        node.capture({name: self._leaf(name) for x in self.inner[node] for name in x.borrowed})

    def with_inner(self) -> Iterator["OnnxGraph"]:
        """This graph, and after it those within it whose nodes are still there."""
        yield self
        for owner, graphs in self.inner.items():
            for graph in graphs if owner.is_live else ():
                yield from graph.with_inner()

    def objection(self, old: Value, new: Value) -> str | None:
        if old.op != "Identity" or self.result not in old.readers or new is not old.operands[0]:
            return None
        has_no_node = new.op in (INPUT, CONSTANT) or self.result in new.readers
        return "an output of the graph needs a node of its own" if has_no_node else None

    def replace(self, old: Value, new: Value, spare: Container[Value] = ()) -> list[Value]:
        for reader in old.readers:
            if isinstance(reader, Node):  # An operand that is read as an attribute may change.
                reader.forget_attrs()
        return super().replace(old, new, spare)

    def release(self, reader: Value, at: int) -> None:
        """Makes one input of `reader` absent, and drops what only that input needed."""
        source, reader.inputs[at] = reader.inputs[at], self._add(Absent(self.scope))
        reader.inputs[at].readers[reader] = [at]
        source.readers[reader].remove(at)
        if not source.readers[reader]:
            del source.readers[reader]
            self.collect(source)

    def _join(self, value: Value, beside: Value) -> None:
        if isinstance(value, NodeValue) and value.original_names is None and value.origin is None:
            value.origin = _origin_of(beside)
        if value.slot is not None and isinstance(value, NodeValue | Output):
            value.name = ""  # It was replaced, and may have handed on its name.
        self._add(value)

    def _take_place(self, old: Value, new: Value) -> None:
        assert isinstance(old, OnnxValue) and isinstance(new, OnnxValue)
        if new.slot is not None:
            return
        new.slot, new.name = old.slot, "" if old.readers else old.name
        if new.known_shape is None and old.type.is_known:
            new.type = old.type
        if isinstance(node := new.inputs[0] if isinstance(new, Output) else new, NodeValue):
            node.replaces_origin = node.origin is _origin_of(old)


def _origin_of(value: Value) -> onnx.NodeProto | None:
    """The node of the model that computes `value`, or that did before some rewrites."""
    node = value.inputs[0] if isinstance(value, Output) else value
    if not isinstance(node, NodeValue):
        return None
    return node.proto if node.original_names else node.origin


def names_of(ports: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    """The names of the inputs or outputs of a graph or of a function."""
    return [each if isinstance(each, str) else each.name for each in ports]


def _input_names(body: Body) -> set[str]:
    sparse = body.sparse_initializer if isinstance(body, onnx.GraphProto) else ()
    return {*names_of(body.input), *(each.values.name for each in sparse)}


def _stated(body: Body, scope: Scope) -> dict[str, Type]:
    ports = (*body.output, *body.input) if isinstance(body, onnx.GraphProto) else ()
    return {each.name: scope.type(each.type) for each in (*body.value_info, *ports)}


def _names_read(body: Body) -> set[str]:
    names: set[str] = set()
    for graph in inference.graphs_in(body):
        names.update(names_of(graph.output), *(node.input[:] for node in graph.node))
    return names - {""}


def _in_dependency_order(rows: list[_NamedNode]) -> list[_NamedNode]:
    """Sorts the nodes topologically. ONNX Runtime accepts any order, and its tools use that."""
    producers = {name: row.at for row in rows for name in row.outputs if name}
    if all(producers.get(name, -1) < row.at for row in rows for name in row.inputs):
        return rows
    read = (_names_read(onnx.GraphProto(node=[row.proto])) & producers.keys() for row in rows)
    sources = {at: sorted(producers[name] for name in names) for at, names in enumerate(read)}
    return [rows[at] for at in graphlib.TopologicalSorter(sources).static_order()]


def _constant_in(node: onnx.NodeProto) -> onnx.TensorProto | Array | None:
    if node.op_type != "Constant" or standard(node.domain) or len(node.attribute) != 1:
        return None
    (attribute,) = node.attribute
    if attribute.ref_attr_name or attribute.name in ("value", "sparse_value"):
        return attribute.t if attribute.HasField("t") else None
    dtypes = {"value_float": "float32", "value_int": "int64", "value_string": "object"}
    return np.array(plain_attribute(attribute), dtypes[attribute.name.removesuffix("s")])
