"""What to draw of the rewrite of an ONNX model: its nodes before and after."""

from collections.abc import Set

import networkx as nx
import onnx

from regraft.frontends.onnx.values import graphs_within
from regraft.graph.value import INPUT
from regraft.inspection.report.side_by_side import Box, side_by_side
from regraft.onnx_rewriting import ModelRewrite


def picture(result: ModelRewrite, whole: bool) -> nx.DiGraph:
    before, after = _dataflow(result.before), _dataflow(result.after, result.computed_anew)
    for graph, other, role in ((before, after, "matched"), (after, before, "new")):
        for key in graph.nodes - other.nodes:
            graph.nodes[key]["box"] = graph.nodes[key]["box"]._replace(role=role)
    return side_by_side(before, after, whole)


def _dataflow(model: onnx.ModelProto, anew: Set[str] = frozenset()) -> nx.DiGraph:
    """The graph of `model` without constants. A node that both sides have has the same key."""
    flow, producers = nx.DiGraph(), {}
    for graph in (model.graph, *graphs_within(list(model.graph.node))):
        for info in graph.input:
            producers[info.name] = key = ("input", info.name)
            flow.add_node(key, box=Box(INPUT, "input", info.name, [_type(info)]))
        for node in (each for each in graph.node if each.op_type != "Constant"):
            key = (
                node.op_type,
                f"{node.name}:{','.join(node.output)}:{anew.isdisjoint(node.output)}",
            )
            flow.add_node(
                key, box=Box(node.op_type, "kept", node.op_type, [", ".join(node.output)])
            )
            flow.add_edges_from((producers[name], key) for name in node.input if name in producers)
            producers |= dict.fromkeys(filter(None, node.output), key)
    return flow


def _type(info: onnx.ValueInfoProto) -> str:
    return onnx.helper.printable_type(info.type).lower() if info.HasField("type") else ""
