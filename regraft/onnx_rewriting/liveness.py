"""Which nodes a set of replacements leaves unused."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from regraft.graph.value import Value
from regraft.onnx_rewriting.emit.terms import EXISTING, Term, Unwritable, subterms
from regraft.onnx_rewriting.nodes import has_graphs, is_standard
from regraft.onnx_rewriting.writer import Facts, Writer


@dataclass
class Plan:
    """Replacements that are made together."""

    sites: list[ir.Value]
    replacements: dict[ir.Value, Term] = field(default_factory=dict)
    freed: list[ir.Node] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    """The Relax values that the replacements compute."""
    before: float = 0.0
    after: float = 0.0
    """Both costs leave out the storing of the results."""
    requests: int = 0
    """How many things it does that the user asked for, whatever they cost."""


@dataclass
class PlannedGraph:
    """The graph as it would be after some plans."""

    plans: list[Plan] = field(default_factory=list)
    freed: set[ir.Node] = field(default_factory=set)
    replaced: set[ir.Value] = field(default_factory=set)
    read: set[ir.Value] = field(default_factory=set)

    def is_gone(self, value: ir.Value) -> bool:
        return value.producer() in self.freed and value not in self.replaced

    def add(self, plan: Plan) -> None:
        self.plans.append(plan)
        self.freed.update(plan.freed)
        self.replaced.update(plan.replacements)
        self.read.update(_leaves(*plan.replacements.values()))

    def copy(self) -> "PlannedGraph":
        return PlannedGraph(list(self.plans), set(self.freed), set(self.replaced), set(self.read))


def _leaves(*roots: Term) -> Iterator[ir.Value]:
    return (each["value"] for each in subterms(*roots) if each.op == EXISTING)


class Liveness:
    """Works backwards from some sites, to find which are needed and which nodes no longer are."""

    def __init__(self, facts: Facts, state: PlannedGraph, opset: int) -> None:
        self._facts, self._state, self._opset = facts, state, opset
        self._freed: dict[ir.Node, None] = {}
        self._read: set[ir.Value] = set()
        self._replacements: dict[ir.Value, Term] = {}

    def after(self, written: Mapping[ir.Value, Term]) -> Plan:
        nodes = {self._facts.place(site): site.producer() for site in written}
        pending = sorted(-place for place in nodes)
        while pending:
            node = nodes[-heapq.heappop(pending)]
            assert node is not None
            if (value := node.outputs[0]) in written:
                if self._is_needed(value):
                    self._replace(value, written[value])
            elif not self._can_go(node):
                continue
            self._freed[node] = None
            for source in filter(None, node.inputs):
                if (place := self._facts.place(source)) >= 0 and place not in nodes:
                    nodes[place] = source.producer()
                    heapq.heappush(pending, -place)
        sites = [site for site in written if site in self._replacements]
        return Plan(sites, self._replacements, list(reversed(self._freed)))

    def _replace(self, value: ir.Value, new: Term) -> None:
        self._replacements[value] = new
        self._read.update(_leaves(new))

    def _users(self, value: ir.Value) -> list[ir.Node]:
        users = value.consumers()
        return [user for user in users if user not in self._freed and user not in self._state.freed]

    def _is_pinned(self, value: ir.Value) -> bool:
        return value.is_graph_output() or value in self._read or value in self._state.read

    def _is_needed(self, value: ir.Value) -> bool:
        return self._is_pinned(value) or bool(self._users(value))

    def _can_go(self, node: ir.Node) -> bool:
        """Whether a node is unused, or used only for sizes that can be computed without it."""
        if node in self._state.freed or has_graphs(node) or any(map(self._is_pinned, node.outputs)):
            return False
        users = [user for value in node.outputs for user in self._users(value)]
        if not all(
            is_standard(user, "Shape", "Size") and user in self._facts.places for user in users
        ):
            return False
        writer = Writer(self._facts, self._state.is_gone, self._opset, ())
        try:
            sizes = [writer.elements(user.outputs[0], self._facts.places[node]) for user in users]
        except Unwritable:
            return False
        for user, new in zip(users, sizes, strict=True):
            self._replace(user.outputs[0], new)
            self._freed[user] = None
        return True
