"""Chooses the sites to replace: where the new nodes cost less than those that are left unused."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import networkx as nx
import onnx_ir as ir

from regraft.onnx_rewriting.analysis.lifting import parts_of
from regraft.onnx_rewriting.emit.context import Permissions
from regraft.onnx_rewriting.emit.terms import EXISTING, Term, Unwritable, subterms, term
from regraft.onnx_rewriting.liveness import Liveness, Plan, PlannedGraph
from regraft.onnx_rewriting.nodes import is_reducing_scatter_nd, is_standard
from regraft.onnx_rewriting.writer import Facts, Writer

# The costs are estimates, so a rewrite has to win clearly.
_WORTHWHILE = 0.85
# Writing a chain at once takes time that grows with the square of its length.
_LONGEST_CHAIN = 32


class Planner:
    def __init__(self, facts: Facts, opset: int, avoid: Collection[str], distinct: bool) -> None:
        self._facts, self._opset, self._avoid, self._distinct = facts, opset, avoid, distinct
        self._requested = {node for node in facts.places if is_standard(node, *avoid)}
        self._requested |= facts.found.own.replaced
        self.reasons: dict[ir.Node, str] = {}
        """Why a node stays."""

    def plans(self) -> list[Plan]:
        """Plans each site alone, or a chain at once if skipping its intermediates is cheaper."""
        state = PlannedGraph()
        for chain in self._chains():
            joint = self._plan(chain, state) if len(chain) > 1 else None
            apart = state if joint is None else state.copy()
            for site in chain:
                if plan := self._plan([site], apart):
                    apart.add(plan)
            if joint and _is_better(joint, apart.plans[len(state.plans) :]):
                state.add(joint)
            else:
                state = apart
        for node in sorted(self._requested - state.freed, key=self._facts.places.__getitem__):
            if plan := self._folded(node, state):
                state.add(plan)
        return state.plans

    def _chains(self) -> list[list[ir.Value]]:
        """The sites, grouped where one builds on another."""
        found, links = self._facts.found, nx.Graph()
        for site, root in found.sites.items():
            links.add_node(site)
            operands = (x for part in parts_of(root, found.holders) for x in (part, *part.operands))
            others = (value for x in operands for value in found.holders.get(x, ()))
            links.add_edges_from((site, other) for other in others if other in found.sites)
        chains = (sorted(each, key=self._facts.place) for each in nx.connected_components(links))
        return [
            chain[start : start + _LONGEST_CHAIN]
            for chain in chains
            for start in range(0, len(chain), _LONGEST_CHAIN)
        ]

    def _writer(self, state: PlannedGraph) -> Writer:
        return Writer(self._facts, state.is_gone, self._opset, self._avoid)

    def _plan(self, sites: list[ir.Value], state: PlannedGraph) -> Plan | None:
        if any(site.producer() in state.freed for site in sites):
            return None
        writer = self._writer(state)
        nodes = {site: self._facts.absorbed_by(site) for site in sites}
        try:
            written = {site: writer.site(site, self._permissions(nodes[site])) for site in sites}
        except Unwritable as reason:
            if len(sites) == 1:
                self.reasons |= dict.fromkeys(nodes[sites[0]], str(reason))
            return None
        plan = self._costed(written, state)
        plan.written = writer.used
        plan.requests += len(self._requested.intersection(itertools.chain(*nodes.values())))
        if plan.requests or plan.after < _WORTHWHILE * plan.before:
            return plan
        if len(sites) == 1:
            self.reasons |= dict.fromkeys(nodes[sites[0]], "no other form is clearly cheaper")
        return None

    def _permissions(self, nodes: Sequence[ir.Node]) -> Permissions:
        """What a ScatterND may do in place of `nodes`.

        ONNX leaves duplicates undefined, but ONNX Runtime's ScatterElements goes in order.
        """
        if "ScatterElements" in self._avoid:
            return Permissions(may_race=True, may_reduce=True)
        scatters = {node.op_type for node in nodes if "Scatter" in node.op_type}
        may_race = self._distinct or scatters == {"ScatterND"}
        return Permissions(may_race, may_reduce=any(map(is_reducing_scatter_nd, nodes)))

    def _folded(self, node: ir.Node, state: PlannedGraph) -> Plan | None:
        """Replaces a node by its elements, if the importer has folded them to numbers or sizes."""
        value, writer = node.outputs[0], self._writer(state)
        try:
            return self._costed({value: writer.elements(value, self._facts.place(value))}, state)
        except Unwritable:
            return None

    def _costed(self, written: Mapping[ir.Value, Term], state: PlannedGraph) -> Plan:
        plan = Liveness(self._facts, state, self._opset).after(written)
        roots = list(plan.replacements.values())
        returned = [x for value, x in plan.replacements.items() if value.is_graph_output()]
        # An output that is only another name for a value is a copy of it.
        copies = [term("Identity", [x], x.shape, x.dtype) for x in returned if x.op == EXISTING]
        costs = self._facts.costs
        plan.after = costs.of(roots + copies, returned + copies)
        plan.before = sum(
            costs.of_node(self._facts.as_term(node), node.outputs[0].is_graph_output())
            for node in plan.freed
        )
        shared = sum(map(costs.of_result, set(roots)))
        plan.before, plan.after = plan.before - shared, max(plan.after - shared, 0)
        plan.requests = sum(each.op == "TensorScatter" for each in subterms(*roots))
        return plan


def _is_better(joint: Plan, apart: Sequence[Plan]) -> bool:
    if joint.requests != (requests := sum(plan.requests for plan in apart)):
        return joint.requests > requests
    return joint.before - joint.after / _WORTHWHILE > sum(p.before - p.after for p in apart)
