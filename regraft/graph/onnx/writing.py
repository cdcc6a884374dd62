"""Writes changed graphs back into their protobuf. All else stays byte for byte."""

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from regraft.graph.onnx import inference
from regraft.graph.onnx.graph import OnnxGraph, names_of
from regraft.graph.onnx.schemas import standard
from regraft.graph.onnx.value import Constant, NodeValue, Output
from regraft.graph.value import ABSENT, INPUT, Value
from regraft.graph.writing import schedule

NameMaker = Callable[[str], str]


def write_back(model: onnx.ModelProto, graphs: Sequence[OnnxGraph]) -> None:
    """Brings `model` up to date with the outermost graphs that were read from it."""
    everything = [inner for each in graphs for inner in each.with_inner()]
    taken = {node.name for each in everything for node in each.proto.node}
    fresh = name_maker(taken.union(*(each.own_names for each in everything)))
    for graph in graphs:
        is_function = isinstance(graph.proto, onnx.FunctionProto)
        has_initialisers = not is_function and model.ir_version >= inference.FIRST_IR_WITH_DEFAULTS
        used: dict[str, int] = {}
        _Writer(graph, fresh, has_initialisers, used).write()
        _import(model.opset_import, used)
        if isinstance(graph.proto, onnx.FunctionProto):
            _import(graph.proto.opset_import, used)


def _import(imports: Any, used: Mapping[str, int]) -> None:
    present = {standard(each.domain) for each in imports}
    imports.extend(helper.make_opsetid(*each) for each in used.items() if each[0] not in present)


def name_maker(taken: Container[str]) -> NameMaker:
    """A function that makes a new name from a stem, never one that is `taken`."""
    serials = itertools.count()

    def fresh(stem: str) -> str:
        while (name := f"regraft_{stem}_{next(serials)}") in taken:
            pass
        return name

    return fresh


class _Writer:
    """Writes one graph. `used` gets the opsets of the new nodes."""

    def __init__(
        self, graph: OnnxGraph, fresh: NameMaker, has_initialisers: bool, used: dict[str, int]
    ) -> None:
        self._graph, self._fresh = graph, fresh
        self._has_initialisers, self._used = has_initialisers, used
        self._nodes = graph.proto.node
        self._names: dict[Value, str] = {}
        """The values that are written under another name than they have."""
        self._node_names: set[str] = set()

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
        self._node_names = {x.proto.name for x in values if isinstance(x, NodeValue)}
        del self._nodes[:]
        for value in values:
            if isinstance(value, NodeValue):
                self._write_node(value)
            elif isinstance(value, Constant) and value.node:
                self._nodes.append(value.node)
        for value, name in copies:
            self._append("Identity", [self._input(value)], name)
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
        names = names_of(self._graph.proto.output)
        results = dict(zip(names, self._graph.result.inputs, strict=True))
        settled = {value for name, value in results.items() if value.name == name}
        self._names = {x: "" for x in values if x.name in results and x not in settled}
        _, *inner = self._graph.with_inner()
        copies = []
        for name, value in results.items():
            if value.name == name:
                continue
            # An inner graph may use the name, as long as it is defined only after that graph.
            is_taken = any(name in each.own_names for each in inner)
            if is_taken or value in settled or value.op == INPUT or isinstance(value, Constant):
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
        """The name of an input. A constant that has none yet is stored here, at its first use."""
        if name := self._names.get(value, value.name):
            return name
        name = self._name(value)
        if isinstance(value, Constant):
            if self._has_initialisers and isinstance(self._graph.proto, onnx.GraphProto):
                self._graph.proto.initializer.append(value.tensor(name))
            else:
                self._append("Constant", [], name, value=value.tensor(name))
        return name

    def _append(self, op: str, inputs: list[str], output: str, **attrs: Any) -> None:
        self._used.setdefault("", self._graph.scope.opsets.get("", 13))
        self._nodes.append(helper.make_node(op, inputs, [output], self._fresh(op), **attrs))

    def _write_node(self, value: NodeValue) -> None:
        names = list(map(self._input, value.arguments)), self._outputs(value)
        moved = self._moved(value) if value.captured else {}
        self._nodes.append(value.proto)
        if names == value.original_names and not moved:
            return
        node = self._nodes[-1]
        node.input[:], node.output[:] = names
        for body in inference.subgraphs(node) if moved else ():
            _rename(body, moved, self._fresh)
        if value.original_names is None:
            self._introduce(node, value)

    def _moved(self, value: NodeValue) -> dict[str, str]:
        """The new names of the values that the node's graphs read from outside."""
        names = {old: self._input(value.inputs[at]) for old, at in value.captured.items()}
        return {old: new for old, new in names.items() if old != new}

    def _outputs(self, value: NodeValue) -> list[str]:
        old = value.original_names[1] if value.original_names else [None] * len(value.fields)
        if not value.is_tuple:
            return [self._name(value), *old[1:]]
        items = {each.index: each for each in value.readers if isinstance(each, Output)}

        def name_of(at: int, name: str | None) -> str:
            if at in items:
                return self._name(items[at])
            # An output that was replaced has handed on its name.
            return self._fresh("unused") if name is None or name in self._graph.named else name

        return list(itertools.starmap(name_of, enumerate(old)))

    def _introduce(self, node: onnx.NodeProto, value: NodeValue) -> None:
        """Gives a new node the metadata of its origin, and its name if it replaces that."""
        origin = value.origin or onnx.NodeProto()
        takes_name = value.replaces_origin and origin.name and origin.name not in self._node_names
        node.name = origin.name if takes_name else self._fresh(value.operator.op_type)
        self._node_names.add(node.name)
        if value.replaces_origin and origin.doc_string:
            node.doc_string = origin.doc_string
        if origin.metadata_props:
            node.metadata_props.extend(origin.metadata_props)
        self._used.setdefault(value.operator.domain, value.scope.opset_for(value.operator))

    def _drop_unused(self, values: Sequence[Value]) -> None:
        graph, proto = self._graph, self._graph.proto
        held = {self._names.get(x, x.name) for x in values}
        gone = graph.named.keys() - held - graph.borrowed.keys()
        remove_named(proto.value_info, gone)
        if isinstance(proto, onnx.GraphProto):
            stored = {name for name in gone if isinstance(graph.named[name], Constant)}
            redefined = {x.name for x in graph.named.values() if x.name in held and not x.is_live}
            remove_named(proto.initializer, stored | redefined)
            remove_named(proto.input, stored)  # Early versions list every initialiser there.


def remove_named(items: Any, names: Container[str]) -> None:
    """Deletes the entries of a repeated field that have one of these names."""
    for at in reversed([at for at, each in enumerate(items) if each.name in names]):
        del items[at]


def _rename(graph: onnx.GraphProto, outer: Mapping[str, str], fresh: NameMaker) -> None:
    """Renames what `graph` reads from outside, and those of its own values that would hide that."""
    own = {each.name for each in (*graph.input, *graph.initializer)}
    own.update(*(node.output for node in graph.node))
    names = {old: new for old, new in outer.items() if old not in own}
    names |= {name: fresh("inner") for name in sorted(own.intersection(names.values()))}
    for each in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in inference.subgraphs(node):
            _rename(inner, names, fresh)
