"""What to draw of the rewrite of an ONNX model: its nodes before and after."""

from collections.abc import Set

import networkx as nx
import onnx

from regraft.frontends.onnx.values import graphs_within
from regraft.inspection.report.drawing import SMALL_GRAPH, around, caption, wrapped
from regraft.onnx_rewriting import Surgery


def picture(surgery: Surgery, whole: bool) -> nx.DiGraph:
    """Both sides as one graph, whose nodes have a `side`, `role`, `title` and `detail`."""
    before, after = _dataflow(surgery.before), _dataflow(surgery.after, surgery.computed_anew)
    is_whole = whole or max(len(before), len(after)) <= SMALL_GRAPH
    drawn = nx.DiGraph()
    for side, graph, other, role in (
        ("before", before, after, "matched"),
        ("after", after, before, "new"),
    ):
        changed = [each for each in graph if each not in other]
        shown = list(graph) if is_whole else around(graph, changed)
        ids = {each: f"{side}{at}" for at, each in enumerate(shown)}
        for each in shown:
            fields = graph.nodes[each] | ({} if each in other else {"role": role})
            drawn.add_node(ids[each], side=side, **fields)
        drawn.add_edges_from((ids[a], ids[b]) for a, b in graph.edges if a in ids and b in ids)
        drawn.graph[side] = caption(side, len(ids), len(graph))
    return drawn


def _dataflow(model: onnx.ModelProto, anew: Set[str] = frozenset()) -> nx.DiGraph:
    """The graph of `model` without constants. A node that both sides have has the same key."""
    flow, producers = nx.DiGraph(), {}
    for graph in (model.graph, *graphs_within(list(model.graph.node))):
        for info in graph.input:
            producers[info.name] = key = ("input", info.name)
            flow.add_node(key, role="input", title=wrapped(info.name), detail=wrapped(_type(info)))
        for node in (each for each in graph.node if each.op_type != "Constant"):
            key = (
                node.op_type,
                f"{node.name}:{','.join(node.output)}:{anew.isdisjoint(node.output)}",
            )
            detail = wrapped(", ".join(node.output))
            flow.add_node(key, role="kept", title=wrapped(node.op_type), detail=detail)
            flow.add_edges_from((producers[name], key) for name in node.input if name in producers)
            producers |= dict.fromkeys(filter(None, node.output), key)
    return flow


def _type(info: onnx.ValueInfoProto) -> str:
    return onnx.helper.printable_type(info.type).lower() if info.HasField("type") else ""
