"""Changed graphs back into their protobuf. What no rewrite touched stays byte for byte."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from regraft.graph.graph import in_order
from regraft.graph.onnx import inference
from regraft.graph.onnx.graph import Body, OnnxGraph, names_of
from regraft.graph.onnx.schemas import standard
from regraft.graph.onnx.value import Constant, NodeValue
from regraft.graph.value import ABSENT, INPUT, Value
from regraft.graph.writing import schedule
from regraft.ir.expressions import TUPLE_ITEM

NameMaker = Callable[[str], str]


def write_back(model: onnx.ModelProto, graphs: Iterable[OnnxGraph]) -> None:
    """Brings `model` up to date with the graphs that were read from it."""
    fresh, imports = name_maker(model), []
    for graph in graphs:
        is_function = isinstance(graph.proto, onnx.FunctionProto)
        has_initialisers = not is_function and model.ir_version >= inference.FIRST_IR_WITH_DEFAULTS
        used: dict[str, int] = {}
        _Writer(graph, fresh, has_initialisers, used).write()
        imports += [(model, used), *[(graph.proto, used)] * is_function]
    for owner, used in imports:
        present = {standard(each.domain) for each in owner.opset_import}
        missing = (each for each in used.items() if each[0] not in present)
        owner.opset_import.extend(helper.make_opsetid(*each) for each in missing)


def name_maker(model: onnx.ModelProto) -> NameMaker:
    """Makes names that nothing in `model` has, from a stem."""
    bodies = [x for body in (model.graph, *model.functions) for x in inference.graphs_in(body)]
    taken = {name for body in bodies for name in _defined(body)}
    taken.update(each.name for body in bodies for each in (*body.node, *body.value_info))
    serials = itertools.count()

    def fresh(stem: str) -> str:
        names = (f"regraft_{stem}_{serial}" for serial in serials)
        return next(name for name in names if name not in taken)

    return fresh


class _Writer:
    def __init__(
        self, graph: OnnxGraph, fresh: NameMaker, has_initialisers: bool, used: dict[str, int]
    ) -> None:
        self._graph, self._fresh = graph, fresh
        self._has_initialisers, self._used = has_initialisers, used
        self._names: dict[Value, str] = {}
        self._nodes: list[onnx.NodeProto] = []

    def write(self) -> None:
        graph = self._graph
        for owner, bodies in graph.inner.items():
            for body in bodies if owner.is_live else ():
                _Writer(body, self._fresh, self._has_initialisers, self._used).write()
            if owner.is_live and any(body.is_changed for body in bodies):
                self._release(owner, bodies)
        if not graph.is_changed:
            return
        values = schedule(graph)
        copies = self._name_results(values)
        for value in _with_origins(values):
            if isinstance(value, NodeValue):
                self._write_node(value)
            elif isinstance(value, Constant) and value.node:
                self._nodes.append(value.node)
        self._nodes += [self._node("Identity", [self._input(x)], name) for x, name in copies]
        del graph.proto.node[:]
        graph.proto.node.extend(self._nodes)
        self._drop_unused(values)

    def _release(self, owner: Value, bodies: Sequence[OnnxGraph]) -> None:
        """Lets go of the values that a node's graphs read no longer."""
        assert isinstance(owner, NodeValue)
        self._graph.is_changed = True
        read = {name for body in bodies for name, x in body.borrowed.items() if x.readers}
        for name in owner.captured.keys() - read:
            self._graph.release(owner, owner.captured[name])
        owner.captured = {name: at for name, at in owner.captured.items() if name in read}

    def _name_results(self, values: Sequence[Value]) -> list[tuple[Value, str]]:
        """Gives each result its output's name. Returns those that need an Identity for it."""
        results = dict(
            zip(names_of(self._graph.proto.output), self._graph.result.inputs, strict=True)
        )
        settled = {value for name, value in results.items() if value.name == name}
        self._names = {x: "" for x in values if x.name in results and x not in settled}
        copies = []
        for name, value in results.items():
            if value.name == name:
                continue
            if value in settled or value.op == INPUT or isinstance(value, Constant):
                copies.append((value, name))
            else:
                self._names[value] = name
                settled.add(value)
        return copies

    def _name(self, value: Value) -> str:
        name = self._names.get(value, value.name)
        if not name and value.op != ABSENT:
            name = self._names[value] = self._fresh(value.op.rpartition(".")[2].lower())
        return name

    def _input(self, value: Value) -> str:
        """The name of an input. A new constant is stored at its first use."""
        is_new = isinstance(value, Constant) and not value.name and value not in self._names
        name = self._name(value)
        if is_new and isinstance(value, Constant):
            if self._has_initialisers and isinstance(self._graph.proto, onnx.GraphProto):
                self._graph.proto.initializer.append(value.tensor(name))
            else:
                self._nodes.append(self._node("Constant", [], name, value=value.tensor(name)))
        return name

    def _node(self, op: str, inputs: list[str], output: str, **attrs: Any) -> onnx.NodeProto:
        self._used.setdefault("", self._graph.scope.opsets.get("", 13))
        return helper.make_node(op, inputs, [output], self._fresh(op), **attrs)

    def _write_node(self, value: NodeValue) -> None:
        proto = value.proto
        inputs = [self._input(value.inputs[at]) for at in value.wired]
        if proto.input != inputs:
            proto.input[:] = inputs
        if (outputs := self._outputs(value)) != proto.output:
            proto.output[:] = outputs
        moved = {old: self._input(value.inputs[at]) for old, at in value.captured.items()}
        if moved := {old: new for old, new in moved.items() if old != new}:
            for body in inference.subgraphs(proto):
                _rename(body, moved, self._fresh)
        if value.is_new:
            self._introduce(value)
        self._nodes.append(proto)

    def _outputs(self, value: NodeValue) -> list[str]:
        if not value.is_tuple:
            return [self._name(value), *value.proto.output[1:]]
        items = {x.attrs["index"]: x for x in value.readers if x.op == TUPLE_ITEM}
        # An output that was replaced has handed on its name.
        is_stale = self._graph.named.__contains__
        return [
            self._name(items[at]) if at in items
            else self._fresh("unused") if value.is_new or is_stale(name)
            else name
            for at, name in enumerate(value.proto.output)
        ]  # fmt: skip

    def _introduce(self, value: NodeValue) -> None:
        """Gives a new node its name and metadata, and notes its opset."""
        proto, origin = value.proto, value.origin or onnx.NodeProto()
        proto.name = (value.is_heir and origin.name) or self._fresh(proto.op_type)
        if value.is_heir and origin.doc_string:
            proto.doc_string = origin.doc_string
        proto.metadata_props.extend(origin.metadata_props)
        self._used.setdefault(proto.domain, value.scope.opset_for(value.operator))

    def _drop_unused(self, values: Sequence[Value]) -> None:
        graph, proto = self._graph, self._graph.proto
        held = {self._names.get(x, x.name) for x in values}
        gone = graph.named.keys() - held - graph.borrowed.keys()
        _remove(proto.value_info, gone)
        if isinstance(proto, onnx.GraphProto):
            stored = {name for name in gone if isinstance(graph.named[name], Constant)}
            _remove(proto.initializer, stored)
            _remove(proto.input, stored)  # Early versions list every initialiser there.


def _with_origins(values: Sequence[Value]) -> Sequence[Value]:
    """`values`, once each new node knows the old one that it helps to replace."""
    nodes = [each for each in values if isinstance(each, NodeValue)]
    names = {each.proto.name for each in nodes if not each.is_new}
    for node in reversed(nodes):
        if node.origin is not None:
            node.is_heir = node.is_heir and node.origin.name not in names
            names.add(node.origin.name if node.is_heir else "")
            for each in in_order(node.inputs, skip=_needs_no_origin):
                if isinstance(each, NodeValue):
                    each.origin = node.origin
    return values


def _needs_no_origin(value: Value) -> bool:
    if not isinstance(value, NodeValue):
        return value.op != TUPLE_ITEM
    return value.origin is not None or not value.is_new


def _remove(items: Any, names: set[str]) -> None:
    for at in reversed([at for at, each in enumerate(items) if each.name in names]):
        del items[at]


def _defined(body: Body) -> set[str]:
    stored = body.initializer if isinstance(body, onnx.GraphProto) else ()
    outputs = (name for node in body.node for name in node.output)
    return {*names_of(body.input), *(each.name for each in stored), *outputs}


def _rename(graph: onnx.GraphProto, outer: Mapping[str, str], fresh: NameMaker) -> None:
    """Renames what `graph` reads from outside, and those of its own values that would hide that."""
    own = _defined(graph)
    names = {old: new for old, new in outer.items() if old not in own}
    names |= {name: fresh("inner") for name in sorted(own.intersection(names.values()))}
    for each in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in inference.subgraphs(node):
            _rename(inner, names, fresh)
