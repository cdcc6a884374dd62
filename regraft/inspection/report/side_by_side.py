"""Puts the graphs before and after a rewrite in one picture, without most of what is unchanged."""

import textwrap
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

import networkx as nx

from regraft.graph.value import INPUT
from regraft.inspection.text import printable
from regraft.tvm_helpers.expressions import CONSTANT

Role = Literal["input", "kept", "matched", "new", "in_place", "copy", "hidden"]

_SMALL_GRAPH = 40
"""A graph with no more nodes is drawn whole."""
_MOST_NODES, _MOST_USERS, _MOST_LISTED, _LABEL_WIDTH = 200, 4, 3, 48


class Box(NamedTuple):
    """How a node is drawn. If it is left out, its `op` is listed in the box that stands for it."""

    op: str
    role: Role
    title: str
    details: Sequence[str]


def side_by_side(before: nx.DiGraph, after: nx.DiGraph, whole: bool) -> nx.DiGraph:
    """Joins two graphs whose nodes each have a `box`, and come after their operands.

    The nodes of the result have a `side`, a `role`, a `title` and a `detail`.
    """
    is_whole = whole or max(len(before), len(after)) <= _SMALL_GRAPH
    picture = nx.DiGraph()
    for side, graph in (("before", before), ("after", after)):
        _add_side(picture, side, graph, list(graph) if is_whole else _around_changes(graph))
    return picture


def _around_changes(graph: nx.DiGraph) -> list[Any]:
    """The changed nodes with their neighbours, as many as a picture can hold."""
    shown = set[Any]()
    for node, box in graph.nodes(data="box"):
        if box.role not in ("input", "kept") and len(shown) < _MOST_NODES:
            shown |= {node, *graph.predecessors(node), *list(graph.successors(node))[:_MOST_USERS]}
    return [node for node in graph if node in shown]


def _add_side(picture: nx.DiGraph, side: str, graph: nx.DiGraph, shown: Sequence[Any]) -> None:
    groups = [*([node] for node in shown), *_hidden_groups(graph, set(shown))]
    for at, group in enumerate(groups):
        _, role, title, details = _box_for([graph.nodes[node]["box"] for node in group])
        texts = {"title": _wrapped(title), "detail": _wrapped(*details)}
        picture.add_node(f"{side}{at}", side=side, role=role, **texts)
    ids = {node: f"{side}{at}" for at, group in enumerate(groups) for node in group}
    edges = ((ids[a], ids[b]) for a, b in graph.edges if a in ids and b in ids)
    picture.add_edges_from((source, user) for source, user in edges if source != user)
    count = sum(len(group) == 1 for group in groups)
    share = "" if count == len(graph) else f" ({count} of {len(graph)} nodes)"
    picture.graph[side] = side.capitalize() + share


def _box_for(group: Sequence[Box]) -> Box:
    if len(group) == 1:
        return group[0]
    calls = Counter(each.op for each in group if each.op not in (INPUT, CONSTANT))
    kinds = [op for op, _ in calls.most_common()] or sorted({each.op for each in group})
    listed = [*kinds[:_MOST_LISTED], *(["..."] if kinds[_MOST_LISTED:] else [])]
    return Box("", "hidden", f"{len(group)} more", [", ".join(listed)])


def _wrapped(*texts: str) -> str:
    """`texts` on lines that fit into a box."""
    return "\n".join(x for text in texts for x in textwrap.wrap(printable(text), _LABEL_WIDTH))


def _hidden_groups(graph: nx.DiGraph, shown: Container[Any]) -> list[list[Any]]:
    """The nodes that are left out, in connected groups, each of which touches one that is shown.

    The nodes of a group have equally many shown ones upstream, so the picture gets no cycle.
    """
    depth = dict.fromkeys(graph, 0)
    for node in graph:
        depth[node] = max((depth[each] + (each in shown) for each in graph.pred[node]), default=0)
    links = nx.Graph()
    links.add_nodes_from(node for node in graph if node not in shown)
    for source, user in graph.edges:
        # An input that only one node reads belongs to that node's group.
        is_private = not graph.pred[source] and len(graph.succ[source]) == 1
        if source in links and user in links and (is_private or depth[source] == depth[user]):
            links.add_edge(source, user)
    places = {node: at for at, node in enumerate(graph)}
    groups = (sorted(each, key=places.__getitem__) for each in nx.connected_components(links))
    return [
        group
        for group in groups
        if any(near in shown for node in group for near in nx.all_neighbors(graph, node))
    ]
