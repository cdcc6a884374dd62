"""Small questions about the nodes and values of onnx-ir."""

import onnx_ir as ir

from regraft.indexing.reference import Array


def describe(node: ir.Node) -> str:
    """Names a node in a message."""
    return f"{node.op_type} node {node.name or node.outputs[0].name!r}"


def is_standard(node: ir.Node, *op_types: str) -> bool:
    """Whether `node` is one of these operators of the standard domain."""
    return not node.domain and node.op_type in op_types


def is_reducing_scatter_nd(node: ir.Node) -> bool:
    is_scatter = is_standard(node, "ScatterND")
    return is_scatter and node.attributes.get_string("reduction", "none") != "none"


def has_graphs(node: ir.Node) -> bool:
    kinds = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
    return any(each.type in kinds for each in node.attributes.values())


def constant_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initialiser or a Constant node. An input's default is no constant."""
    node = value.producer()
    if node is None or not is_standard(node, "Constant"):
        return None if value.is_graph_input() else value.const_value
    if "value" in node.attributes:  # `get_const_tensor` would rename this one.
        return node.attributes["value"].as_tensor()
    return None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(value)


def constant_array(value: ir.Value | None) -> Array | None:
    """The elements of a constant that is stored in the model itself."""
    tensor = None if value is None else constant_tensor(value)
    return None if tensor is None or isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
