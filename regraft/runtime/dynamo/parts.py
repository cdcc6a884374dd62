"""Imports one of regraft's stages as a Relax function."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from tvm import IRModule

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size
from regraft.frontends.interface.nesting import with_nesting
from regraft.frontends.interface.state import with_state
from regraft.frontends.torch.registry import dtype_named
from regraft.frontends.torch.translate import constant_from, translate
from regraft.runtime.dynamo.layouts import inverse, memory_order
from regraft.runtime.dynamo.partition import Partition, producer
from regraft.tvm_helpers.manifest import Nesting


class Part:
    """Its function takes the `inputs`, returns the `results`, and mutates inputs by `updates`."""

    def __init__(
        self,
        root: GraphModule,
        partition: Partition,
        members: Sequence[Node],
        frozen: Mapping[Node, torch.Tensor],
    ) -> None:
        self._root, self._partition = root, partition
        self._frozen, self._members = frozen, set(members)
        writes = [each for each in members if each in partition.writes]
        self.updates: dict[Node, Node] = {each.args[0]: each.args[1] for each in writes}
        self.operators = [each for each in members if each not in writes]
        self.results = [each for each in self.operators if self._is_needed_later(each)]
        self._graph, self._sources = Graph(), list[Node]()
        self._copies: dict[Node, Node] = {}
        for node in (*self.updates, *self.operators):
            self._copy(node)
        self._graph.output([self._copy(each) for each in (*self.results, *self.updates.values())])
        self._module = GraphModule(root, self._graph)
        self._tensors = [x for x in self._sources if x not in frozen and not _is_integer(x)]
        sizes = {_named(size) for each in self._tensors for size in each.meta["val"].shape}
        integers = [each for each in self._sources if _is_integer(each)]
        self.inputs = self._tensors + [x for x in integers if _named(x.meta["val"]) not in sizes]

    def _is_needed_later(self, node: Node) -> bool:
        """A later use of an input's new value is given that input."""
        if node in self.updates.values() or not isinstance(node.meta.get("val"), torch.Tensor):
            return False
        readers = self._partition.readers(node, but_through=self.updates.values())
        return any(each not in self._members for each in readers)

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            if node in self._members or node in self._partition.repeated:
                self._copies[node] = self._graph.node_copy(node, self._copy)
            else:
                self._sources.append(node)
                self._copies[node] = self._graph.placeholder(node.name)
                self._copies[node].meta = node.meta
        return self._copies[node]

    def original(self, copy: object) -> Node | None:
        """The node of the whole graph that this node of the part is a copy of."""
        return next((node for node, each in self._copies.items() if each is copy), None)

    def alone(self, node: Node) -> "Part":
        """A part with just one of these operators."""
        members = [each for each in self.operators if producer(each) is node]
        return Part(self._root, self._partition, members, self._frozen)

    def imported(self) -> IRModule:
        b, symbols = Builder(), dict[str, Size]()
        parameters = {node: _parameter(b, node, symbols) for node in self.inputs}
        if not parameters:
            b.parameter("unused", [1], "float32")  # Results take the kind of the first input.

        def value_of(node: Node) -> Any:
            if node in self._frozen:
                return constant_from(self._frozen[node])
            if node in self._tensors:
                order = memory_order(node)
                x = parameters[node]
                return b.emit(arrays.permute(b, x, inverse(order))) if order else x
            if node in parameters:
                return b.read_integers(parameters[node])[0]
            return symbols.get(str(size := _named(node.meta["val"])), size)

        def body() -> list[Expr]:
            values = translate(b, self._module, list(map(value_of, self._sources)))
            orders = map(memory_order, (*self.results, *self.updates))
            return [
                b.emit(arrays.permute(b, x, order)) if order else x
                for x, order in zip(values, orders, strict=True)
            ]

        mod, count = b.build(body), len(self.results)
        positions = {parameters[node].name: count + at for at, node in enumerate(self.updates)}
        mod["main"] = with_state(mod["main"], positions, {})
        arguments: dict[str, Any] = {str(each.name): at for at, each in enumerate(b.params)}
        return with_nesting(mod, Nesting(arguments, {"tuple": list(range(count))}))


def _is_integer(node: Node) -> bool:
    return isinstance(node.meta["val"], int | torch.SymInt)


def _named(size: int | torch.SymInt) -> int | str:
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else str(size.node.expr)


def _parameter(b: Builder, node: Node, symbols: dict[str, Size]) -> Expr:
    """A size such as `2*s0` gets a symbol of its own, as Relax cannot solve for `s0`."""
    if _is_integer(node):
        return b.parameter(node.name, [], "int64")
    value = node.meta["val"]
    sizes = [_named(value.shape[at]) for at in memory_order(node) or range(value.ndim)]
    for size in sizes:
        if isinstance(size, str) and size not in symbols:
            symbols[size] = b.symbol(size)
    shape = [symbols[size] if isinstance(size, str) else size for size in sizes]
    return b.parameter(node.name, shape, dtype_named(value.dtype))
