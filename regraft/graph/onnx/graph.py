"""Reads the graphs of an ONNX model: the main one, each branch and body, and each function."""

import contextlib
import graphlib
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from regraft.graph.graph import ValueGraph
from regraft.graph.onnx import folding, inference  # noqa: F401  (`folding` extends `fold`)
from regraft.graph.onnx.nodes import Node, absent, inferred, output_of
from regraft.graph.onnx.schemas import plain_attribute, standard
from regraft.graph.onnx.value import Array, Constant, NodeValue, OnnxValue, Scope, WeightReader
from regraft.graph.value import INPUT, RETURN, Value
from regraft.ir.expressions import CONSTANT, TUPLE_ITEM

Body = onnx.GraphProto | onnx.FunctionProto
Types = Mapping[str, onnx.TypeProto]


class OnnxGraph(ValueGraph):
    """One graph or function body. What it reads from a graph around it is an input or a constant.

    `typed` is the same graph after shape inference. Without it, types are inferred node by node.
    """

    def __init__(
        self,
        proto: Body,
        scope: Scope,
        typed: onnx.GraphProto | None,
        outer: "OnnxGraph | None" = None,
        given: Types | None = None,
        defaults: Container[str] = (),
    ) -> None:
        super().__init__()
        self.proto, self.scope, self._outer = proto, scope, outer
        self.inner: dict[Value, list[OnnxGraph]] = {}
        """The graphs of each node that has any."""
        self.named: dict[str, OnnxValue] = {}
        self.borrowed: dict[str, OnnxValue] = {}
        """What it reads from the graphs around it."""
        self._typed, self._types = typed, {**(given or {}), **_stated(typed or proto)}
        stored = proto.initializer if isinstance(proto, onnx.GraphProto) else ()
        self._stored = {each.name: each for each in stored if each.name not in defaults}
        self._inputs = _input_names(proto)
        self._needed = _names_read(proto)
        for slot, (at, node) in enumerate(_in_dependency_order(proto.node)):
            self._read_node(node, at, slot)
        returned = list(map(self._leaf, names_of(proto.output)))
        self.result = self._add(OnnxValue(RETURN, returned, scope, None, ""))
        for value in self._values:
            value.is_kept = not value.readers

    def _leaf(self, name: str) -> OnnxValue:
        if value := self.named.get(name):
            return value
        if not name:
            return self._added(absent(self.scope))
        if name in self._stored:
            value = Constant(self._stored[name], self.scope, name)
        elif name in self._inputs:
            value = OnnxValue(INPUT, (), self.scope, self._types.get(name), name)
        elif self._outer is None:
            raise ValueError(f"the ONNX model is not valid: nothing defines {name!r}")
        elif isinstance(outside := self._outer._leaf(name), Constant):
            value = self.borrowed[name] = Constant(outside.data, self.scope, name)
        else:
            value = self.borrowed[name] = OnnxValue(INPUT, (), self.scope, outside.type, name)
        self.named[name] = self._added(value)
        return value

    def _added(self, value: OnnxValue) -> OnnxValue:
        self._add(value)
        return value

    def _read_node(self, proto: onnx.NodeProto, at: int, slot: int) -> None:
        outputs = list(proto.output)
        value: OnnxValue
        if proto.op_type == "Constant" and (data := _constant_in(proto)) is not None:
            value = Constant(data, self.scope, outputs[0])
            value.node = proto
        else:
            inputs = list(map(self._leaf, proto.input))
            uses_others = not self._needed.isdisjoint(outputs[1:])
            value = Node(proto, inputs, self.scope, self._types_of(proto, inputs), uses_others)
            if bodies := inference.subgraphs(proto):
                self._read_bodies(value, bodies, at)
            for each in value.inputs:
                if not each.is_live:
                    self._add(each)
        value.slot, value.level = slot, slot + 1
        self._add(value)
        if not (isinstance(value, NodeValue) and value.is_tuple):
            self.named[outputs[0]] = value
            return
        for index, name in enumerate(outputs):
            if name in self._needed:
                self.named[name] = item = self._added(output_of(value, index, name))
                item.slot = slot

    def _types_of(
        self, proto: onnx.NodeProto, inputs: Sequence[Value]
    ) -> list[onnx.TypeProto | None]:
        types = list(map(self._types.get, proto.output))
        if self._typed is None and None in types:
            with contextlib.suppress(*inference.INVALID):
                pairs = zip(types, inferred(proto, inputs, self.scope), strict=True)
                return [stated or found for stated, found in pairs]
        return types

    def _read_bodies(self, node: Node, bodies: Sequence[onnx.GraphProto], at: int) -> None:
        typed = inference.subgraphs(self._typed.node[at]) if self._typed else [None] * len(bodies)
        pairs = zip(bodies, typed, strict=True)
        self.inner[node] = [OnnxGraph(body, self.scope, types, self) for body, types in pairs]
        names = dict.fromkeys(name for each in self.inner[node] for name in each.borrowed)
        node.captured = {name: len(node.inputs) + at for at, name in enumerate(names)}
        node.inputs += map(self._leaf, names)

    def with_inner(self) -> Iterator["OnnxGraph"]:
        """This graph, and after it those within it whose nodes are still there."""
        yield self
        for owner, graphs in self.inner.items():
            for graph in graphs if owner.is_live else ():
                yield from graph.with_inner()

    def objection(self, old: Value, new: Value) -> str | None:
        is_returned = self.result in old.readers
        has_no_node = new.op in (INPUT, CONSTANT) or self.result in new.readers
        if old.op == "Identity" and is_returned and has_no_node and new is old.operands[0]:
            return "an output of the graph needs a node of its own"
        return None

    def replace(self, old: Value, new: Value, spare: Container[Value] = ()) -> list[Value]:
        for reader in old.readers:
            if isinstance(reader, Node):  # An operand that is read as an attribute may change.
                reader.__dict__.pop("attrs", None)
        return super().replace(old, new, spare)

    def release(self, reader: Value, at: int) -> None:
        """Makes one input of `reader` absent, and drops what only that input needed."""
        source, reader.inputs[at] = reader.inputs[at], self._added(absent(self.scope))
        reader.inputs[at].readers[reader] = [at]
        source.readers[reader].remove(at)
        if not source.readers[reader]:
            del source.readers[reader]
            self.collect(source)

    def _revive(self, value: Value) -> None:
        if isinstance(value, OnnxValue) and not isinstance(value, Constant):
            value.name = ""

    def _take_place(self, old: Value, new: Value) -> None:
        assert isinstance(old, OnnxValue) and isinstance(new, OnnxValue)
        if new.slot is not None:
            return
        new.slot, new.name = old.slot, "" if old.readers else old.name
        if new.known_shape is None and old.type is not None:
            new.take_type(old.type)
        heir, source = _node_of(new), _node_of(old)
        if heir and source and heir.origin is None:
            heir.origin, heir.is_heir = source.origin if source.is_new else source.proto, True


def graphs_of_model(
    model: onnx.ModelProto, read_weight: WeightReader | None = None
) -> list[tuple[str, OnnxGraph]]:
    """The main graph and each function's body, with their names. Reading changes nothing."""
    scope, defaults = Scope(model.opset_import, read_weight), inference.defaults_of(model)
    graph = OnnxGraph(model.graph, scope, inference.with_types(model), defaults=defaults)
    found, calls = [("main", graph)], defaultdict(list)
    for function in _callers_first(model.functions):
        for value in (value for each in found[-1][1].with_inner() for value in each.values):
            if isinstance(value, NodeValue):
                calls[_callee(value.proto)].append(value.operands)
        sites = calls[_identity(function)]
        given = {name: _common_type(sites, at) for at, name in enumerate(function.input)}
        own = Scope(function.opset_import, read_weight)
        found.append((function.name, OnnxGraph(function, own, None, given=given)))
    return found


def _identity(function: onnx.FunctionProto) -> tuple[str, str, str]:
    return function.domain, function.name, function.overload


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _callers_first(functions: Iterable[onnx.FunctionProto]) -> list[onnx.FunctionProto]:
    known = {_identity(each): each for each in functions}
    callees = {
        key: [_callee(node) for body in inference.graphs_in(function) for node in body.node]
        for key, function in known.items()
    }
    ordered = reversed(list(graphlib.TopologicalSorter(callees).static_order()))
    return [known[key] for key in ordered if key in known]


def _common_type(sites: Sequence[Sequence[Value]], at: int) -> onnx.TypeProto:
    """What is true of one argument at every call of a function."""
    arguments = [each[at] if at < len(each) else None for each in sites]
    common = onnx.TypeProto()
    types = [x.type for x in arguments if isinstance(x, OnnxValue) and x.type and x.dtype]
    if not types or len(types) < len(sites) or len({x.dtype for x in arguments if x}) > 1:
        return common
    common.CopyFrom(types[0])
    if len({x.rank for x in arguments if x}) > 1:
        common.tensor_type.ClearField("shape")
    for axis, size in enumerate(common.tensor_type.shape.dim):
        if any(each.tensor_type.shape.dim[axis] != size for each in types):
            size.Clear()
    return common


def _node_of(value: Value) -> NodeValue | None:
    node = value.inputs[0] if value.op == TUPLE_ITEM else value
    return node if isinstance(node, NodeValue) else None


def names_of(ports: Iterable[str | onnx.ValueInfoProto]) -> list[str]:
    """The names of the inputs or outputs of a graph or of a function."""
    return [each if isinstance(each, str) else each.name for each in ports]


def _input_names(body: Body) -> set[str]:
    sparse = body.sparse_initializer if isinstance(body, onnx.GraphProto) else ()
    return {*names_of(body.input), *(each.values.name for each in sparse)}


def _stated(body: Body) -> dict[str, onnx.TypeProto]:
    ports = (*body.output, *body.input) if isinstance(body, onnx.GraphProto) else ()
    return {each.name: each.type for each in (*body.value_info, *ports)}


def _names_read(body: Body) -> set[str]:
    names: set[str] = set()
    for graph in inference.graphs_in(body):
        names.update(names_of(graph.output), *(node.input for node in graph.node))
    return names - {""}


def _in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes with their places. ONNX Runtime accepts them in any order, and so do its tools."""
    listed = list(enumerate(nodes))
    producers = {name: at for at, node in listed for name in node.output if name}
    if all(producers.get(name, -1) < at for at, node in listed for name in node.input):
        return listed
    sources = {
        at: [producers[x] for x in _names_read(onnx.GraphProto(node=[node])) & producers.keys()]
        for at, node in listed
    }
    return [listed[at] for at in graphlib.TopologicalSorter(sources).static_order()]


def _constant_in(node: onnx.NodeProto) -> onnx.TensorProto | Array | None:
    if standard(node.domain) or len(node.attribute) != 1 or node.attribute[0].ref_attr_name:
        return None
    (attribute,) = node.attribute
    if attribute.name in ("value", "sparse_value"):
        return attribute.t if attribute.name == "value" else None
    dtypes = {"value_float": "float32", "value_int": "int64", "value_string": "object"}
    return np.array(plain_attribute(attribute), dtypes[attribute.name.removesuffix("s")])
