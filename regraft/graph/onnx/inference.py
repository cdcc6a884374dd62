"""Runs onnx's inference on a node and its checker on a model, without copying the weights."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import helper

from regraft.graph.onnx.schemas import standard, stated_attributes

FIRST_IR_WITH_DEFAULTS = 4
"""From here on, an initialiser that is also an input is only a default. Before, all are both."""

MOST_SHOWN = 128
"""Inference reads the elements of a constant only for shapes, axes and scales, which are short."""

HAVE_GRAPHS = ("If", "Loop", "Scan", "SequenceMap")

_POOLS = ("AveragePool", "LpPool", "MaxPool")

INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The branches or the body of a node."""
    return [
        graph
        for each in node.attribute
        for graph in ([each.g] if each.HasField("g") else each.graphs)
    ]


def graphs_in(graph: Any) -> Iterator[Any]:
    """`graph`, which may be a function, and the graphs within it at every depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_in(inner)


def defaults_of(model: onnx.ModelProto) -> set[str]:
    """The names of the initialisers that a caller may override."""
    if model.ir_version < FIRST_IR_WITH_DEFAULTS:
        return set()
    inputs = {each.name for each in model.graph.input}
    return {each.name for each in model.graph.initializer if each.name in inputs}


def output_types(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    types: dict[str, onnx.TypeProto],
    constants: dict[str, onnx.TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, onnx.TypeProto]:
    """Infers the types of one node's outputs, by their names, from those of its inputs."""
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    return onnx.shape_inference.infer_node_outputs(
        schema, stand_in(node), types, constants, None, imports
    )


def may_have_ceil_mode(node: onnx.NodeProto) -> bool:
    """Whether `node` is a pool that has `ceil_mode`, or takes that from its function's caller."""
    return node.op_type in _POOLS and any(
        each.name == "ceil_mode" and (each.i or each.ref_attr_name) for each in node.attribute
    )


def is_miscounted(node: onnx.NodeProto) -> bool:
    """Whether `node` is a pool for which onnx may infer one window too many."""
    return _corrected_window(node) is not None


def _corrected_window(node: onnx.NodeProto) -> list[int] | None:
    """For a pool whose output size onnx may infer wrongly, a window that gives the right size.

    With `ceil_mode`, runtimes drop a last window that starts past the input, but before opset 22
    the inference counts it. Widening the window to a stride plus the end's padding removes just
    that one.
    """
    if not may_have_ceil_mode(node) or any(each.ref_attr_name for each in node.attribute):
        return None
    attrs = stated_attributes(node)
    rank = len(sizes := attrs.get("kernel_shape", ()))
    strides, dilations = (attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    end_pads = attrs.get("pads", [0, 0] * rank)[rank:]
    window = [(size - 1) * step + 1 for size, step in zip(sizes, dilations, strict=False)]
    widened = [max(n, step + pad) for n, step, pad in zip(window, strides, end_pads, strict=False)]
    return widened if widened != window else None


def stand_in(node: onnx.NodeProto) -> onnx.NodeProto:
    """`node`, or a stand-in for which onnx infers the shapes that `node` really gives."""
    if (window := _corrected_window(node)) is None or standard(node.domain):
        return node
    attrs: dict[str, Any] = stated_attributes(node) | {"kernel_shape": window, "dilations": None}
    return helper.make_node(node.op_type, node.input, node.output, domain=node.domain, **attrs)


def why_invalid(model: onnx.ModelProto) -> str | None:
    """What onnx's full checker objects to, if anything."""
    try:
        onnx.checker.check_model(without_weights(model), full_check=True)
    except INVALID as error:
        return " ".join(str(error).split())
    return None


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which weights and defaults are inputs, so that nothing is inferred from them."""
    old, defaults = model.graph, defaults_of(model)
    copy = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    new = copy.graph
    new.name = old.name
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(new, field).extend(getattr(old, field))
    inputs = {each.name for each in old.input}
    typed = functools.cache(helper.make_tensor_type_proto)
    for tensor in old.initializer:
        if is_short(tensor) and tensor.name not in defaults:
            new.initializer.append(tensor)
        elif tensor.name not in inputs:
            new.input.add(name=tensor.name, type=typed(tensor.data_type, tuple(tensor.dims[:])))
    return copy


def is_short(tensor: onnx.TensorProto) -> bool:
    """Whether inference gets to see the elements of `tensor`."""
    return math.prod(tensor.dims[:]) <= MOST_SHOWN and not tensor.data_location
