"""Runs onnx's shape inference and its checker on a model, without copying its weights."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import helper

FIRST_IR_WITH_DEFAULTS = 4
"""From here on, an initialiser that is also an input is only a default. Before, all are both."""

MOST_SHOWN = 128
"""Inference reads the elements of a constant only for shapes, axes and scales, which are short."""

HAVE_GRAPHS = ("If", "Loop", "Scan", "SequenceMap")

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


def with_types(model: onnx.ModelProto) -> onnx.GraphProto:
    """The main graph, perhaps without its weights, with the types that hold for every input."""
    defaults = defaults_of(model)
    if not defaults and _states_every_shape(model.graph):  # Only saves time.
        return model.graph
    outline = _outline(model)
    short = {x.name for x in model.graph.initializer if x.name in defaults and _is_short(x)}
    if short:
        _forget_sizes(outline.graph, short)
    try:
        return onnx.shape_inference.infer_shapes(outline, data_prop=True).graph
    except INVALID:  # What the model states remains.
        return outline.graph


def _states_every_shape(graph: onnx.GraphProto) -> bool:
    """As the newer exporters do."""
    if len(graph.value_info) + len(graph.output) < len(graph.node):
        return False
    stated = {
        x.name for x in (*graph.value_info, *graph.output) if x.type.tensor_type.HasField("shape")
    }
    return all(
        node.op_type not in HAVE_GRAPHS and stated.issuperset(node.output[:]) for node in graph.node
    )


def why_invalid(model: onnx.ModelProto) -> str | None:
    """What onnx's full checker objects to, if anything."""
    try:
        onnx.checker.check_model(_outline(model), full_check=True)
    except INVALID as error:
        return " ".join(str(error).split())
    return None


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which weights and defaults are inputs, so that nothing is inferred from them."""
    old, defaults = model.graph, defaults_of(model)
    outline = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    new = outline.graph
    new.name = old.name
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(new, field).extend(getattr(old, field))
    inputs, typed = (
        {each.name for each in old.input},
        functools.cache(helper.make_tensor_type_proto),
    )
    for tensor in old.initializer:
        if _is_short(tensor) and tensor.name not in defaults:
            new.initializer.append(tensor)
        elif tensor.name not in inputs:
            new.input.add(name=tensor.name, type=typed(tensor.data_type, tuple(tensor.dims[:])))
    return outline


def _is_short(tensor: onnx.TensorProto) -> bool:
    return math.prod(tensor.dims[:]) <= MOST_SHOWN and not tensor.data_location


def _forget_sizes(graph: onnx.GraphProto, defaults: set[str]) -> None:
    """Clears the stated sizes that may follow from `defaults`: tools infer them from those."""
    affected = set(defaults)
    for node in graph.node:
        for inner in subgraphs(node):
            _forget_sizes(inner, affected)
        if not affected.isdisjoint(node.input) or subgraphs(node):
            affected.update(filter(None, node.output))
    for info in (*graph.value_info, *graph.output):
        if info.name in affected and info.name not in defaults:
            for size in info.type.tensor_type.shape.dim:
                size.Clear()
