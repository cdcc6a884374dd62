"""What to draw of a rewrite: the graph before and the graph after, as nodes and edges."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import networkx as nx
import tvm
from tvm import relax

from regraft.graph.operators import TAKE_A_TUPLE, TAKE_OPERANDS, callee_name
from regraft.graph.value import FENCE, INPUT, RETURN, Value
from regraft.indexing.describe import format_shape
from regraft.inspection.report.drawing import SMALL_GRAPH, around, caption, wrapped
from regraft.inspection.report.explain import Names, operations_of
from regraft.inspection.report.facts import IndexedOperation
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import format_bytes
from regraft.matcher.search import graphs_of
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE

Role = Literal["input", "kept", "matched", "new", "in_place", "copy", "hidden"]

_MOST_LISTED = 3


class Node(NamedTuple):
    role: Role
    title: str
    detail: str


def picture(rewriting: Rewriting, whole: bool) -> nx.DiGraph:
    """Both sides as one graph, whose nodes have a `side`, `role`, `title` and `detail`."""
    before, after = _dataflow(rewriting.before), _dataflow(rewriting.lowered)
    labels = _Labels.of(rewriting)
    untouched = (value for value in after if value.var not in labels.rules)
    kept = set(map(_identity, before)) & set(map(_identity, untouched))
    is_whole = whole or max(len(before), len(after)) <= SMALL_GRAPH

    def role(value: Value, changed: Role) -> Role:
        return "kept" if _identity(value) in kept and value.var not in labels.rules else changed

    as_imported = _Labels(Names(), {}, {})
    sides = {
        "before": (
            before,
            {each: as_imported.node(each, role(each, "matched")) for each in before},
        ),
        "after": (after, {each: labels.node(each, role(each, "new")) for each in after}),
    }
    drawn = nx.DiGraph()
    for side, (graph, nodes) in sides.items():
        changed = (value for value, node in nodes.items() if node.role not in ("input", "kept"))
        shown = list(nodes) if is_whole else around(graph, changed)
        _add_side(drawn, side, graph, nodes, shown)
    return drawn


def _add_side(
    drawn: nx.DiGraph,
    side: str,
    graph: nx.DiGraph,
    nodes: Mapping[Value, Node],
    shown: Sequence[Value],
) -> None:
    groups = [*([value] for value in shown), *_hidden_groups(graph, set(shown))]
    boxes = [(group, _marker(group) if group[1:] else nodes[group[0]]) for group in groups]
    ids = {value: f"{side}{at}" for at, (values, _) in enumerate(boxes) for value in values}
    drawn.add_nodes_from((ids[each[0]], {"side": side, **node._asdict()}) for each, node in boxes)
    edges = ((ids[a], ids[b]) for a, b in graph.edges if a in ids and b in ids)
    drawn.add_edges_from((source, user) for source, user in edges if source != user)
    drawn.graph[side] = caption(side, sum(len(group) == 1 for group in groups), len(graph))


def _dataflow(mod: tvm.IRModule) -> nx.DiGraph:
    flow = nx.DiGraph()
    for _, graph in graphs_of(mod):
        for value in filter(_is_drawn, graph.values):
            flow.add_node(value)
            flow.add_edges_from((source, value) for source in _sources(value))
    return flow


def _is_drawn(value: Value) -> bool:
    if value.op == CONSTANT:
        return value.shape != ()
    return value.op not in (ALIAS, FENCE, LITERAL, TUPLE)


def _sources(value: Value) -> Iterable[Value]:
    for source in value.inputs:
        yield from [source] if _is_drawn(source) else _sources(source)


def _identity(value: Value) -> tuple[str, str]:
    """A key that pairs a value before with itself after: its variable may be new, its name not."""
    return value.op, value.name


@dataclass(frozen=True)
class _Labels:
    names: Names
    operations: Mapping[relax.Var, IndexedOperation]
    rules: Mapping[relax.Var, Sequence[str]]
    """The rules that made each new variable."""

    @staticmethod
    def of(rewriting: Rewriting) -> "_Labels":
        names = Names()
        operations = {site.variable: each for site, each in operations_of(rewriting, names)}
        made = (each for each in rewriting.journal.made if each.var is not None)
        rules = {each.var: [each.history.rule] for each in made if each.history}
        rules |= {variable: each.rules for variable, each in operations.items() if each.rules}
        return _Labels(names, operations, rules)

    def node(self, value: Value, role: Role) -> Node:
        has_shape = value.op != RETURN and value.known_shape is not None
        shape = f"{value.dtype} {format_shape(value.shape)}" if has_shape else ""
        name = value.name if value.var is None else self.names.of_variable(value.var)
        if value.op in (INPUT, CONSTANT, RETURN):
            return _labelled("input", name, shape)
        title, fact = _title(value), shape
        if (operation := self.operations.get(value.var)) and operation.kernel is not None:
            role, title = "new", operation.notation
            if operation.in_place:
                role, fact = "in_place", "in place"
            elif operation.in_place is not None:
                role, fact = "copy", f"copies {format_bytes(operation.bytes_copied)}"
        first, *others = self.rules.get(value.var) or [""]
        maker = first and f"by {first}" + (f" and {len(others)} more" if others else "")
        return _labelled(role, title, f"{name}: {fact}" if fact else name, maker)


def _title(value: Value) -> str:
    is_call = value.op in (*TAKE_A_TUPLE, *TAKE_OPERANDS)
    name = callee_name(value.operands[0]) if is_call else None
    return f"{value.op} {name}" if name else value.op


def _marker(group: Sequence[Value]) -> Node:
    calls = Counter(each.op for each in group if each.op not in (INPUT, CONSTANT))
    kinds = [op for op, _ in calls.most_common()] or sorted({each.op for each in group})
    listed = [*kinds[:_MOST_LISTED], *(["..."] if kinds[_MOST_LISTED:] else [])]
    return _labelled("hidden", f"{len(group)} more", ", ".join(listed))


def _labelled(role: Role, title: str, *details: str) -> Node:
    return Node(role, wrapped(title), wrapped(*details))


def _hidden_groups(graph: nx.DiGraph, shown: Container[Value]) -> list[list[Value]]:
    """The values that are left out, in connected groups, each of which touches one that is shown.

    The values of a group have equally many shown ones upstream, so the picture gets no cycle.
    """
    depth: dict[Value, int] = {}
    for value in graph:
        depth[value] = max((depth[each] + (each in shown) for each in graph.pred[value]), default=0)
    links = nx.Graph()
    links.add_nodes_from(value for value in graph if value not in shown)
    for source, user in graph.edges:
        # An input that only one value reads belongs to that value's group.
        is_private = not graph.pred[source] and len(graph.succ[source]) == 1
        if source in links and user in links and (is_private or depth[source] == depth[user]):
            links.add_edge(source, user)
    groups = (sorted(each, key=lambda v: v.serial) for each in nx.connected_components(links))
    return [
        group
        for group in groups
        if any(near in shown for value in group for near in nx.all_neighbors(graph, value))
    ]
