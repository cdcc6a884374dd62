"""The part of a graph in which the built-in rules may find something. Only that is imported."""

import onnx
import onnx_ir as ir

from regraft.graph.onnx.inference import HAVE_GRAPHS, graphs_in

INDEXED = frozenset(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])

_VIEWS = frozenset(
    [
        *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Split"),
        *("Squeeze", "Tile", "Transpose", "Unsqueeze"),
    ]
)
_STARTS = INDEXED | {"Concat", "NonZero", "Transpose", "Where"}
_WORTH_A_LOOK = _STARTS.union(HAVE_GRAPHS)


def seeds_of(graph: onnx.GraphProto) -> set[str]:
    """The outputs of the nodes that are a read or a write, or may hide one."""
    nodes = [(node.op_type, node) for node in graph.node]
    producers = {node.output[0]: (op, node) for op, node in nodes if node.output}

    def source(name: str, through: frozenset[str] = frozenset()) -> str:
        op, node = producers.get(name, ("", None))
        for _ in nodes:  # A damaged model may have a cycle.
            if node is None or op not in through or not node.input:
                break
            op, node = producers.get(node.input[0], ("", None))
        return str(op)

    def is_seed(op: str, inputs: list[str]) -> bool:
        match op:
            case "Gather":
                return source(inputs[0]) != "Shape"
            case "Concat":
                return "Slice" in map(source, inputs)
            case "Transpose":
                return source(inputs[0]) == "Transpose"
            case "Where":
                return source(inputs[0], _VIEWS | {"Not"}) == "Equal"
        return True

    starts = ((op, node) for op, node in nodes if op in _STARTS and node.input and node.output)
    return {node.output[0] for op, node in starts if is_seed(op, node.input)}


def has_seeds(model: onnx.ModelProto) -> bool:
    outermost = (model.graph, *model.functions)
    if all(node.op_type not in _WORTH_A_LOOK for body in outermost for node in body.node):
        return False  # Only saves time.
    return any(seeds_of(graph) for body in outermost for graph in graphs_in(body))


def region_around(graph: ir.Graph, seeds: set[str]) -> set[ir.Node]:
    """The seeds, the views of them, all that those are computed from, and their readers."""
    region = {node for node in graph if node.outputs and node.outputs[0].name in seeds}
    for node in graph:
        if node.op_type in _VIEWS and not region.isdisjoint(node.predecessors()):
            region.add(node)
    for node in reversed(graph):
        if node in region:
            region.update(node.predecessors())
    return region | {node for node in graph if not region.isdisjoint(node.predecessors())}
