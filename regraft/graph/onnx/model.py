"""The graphs of a whole model: the main one, and the body of each function."""

from collections import defaultdict
from collections.abc import Sequence

import onnx

from regraft.graph.onnx import inference
from regraft.graph.onnx.functions import callee, callers_first, identity
from regraft.graph.onnx.graph import OnnxGraph
from regraft.graph.onnx.model_types import infer_types
from regraft.graph.onnx.types import UNKNOWN, Scope, Type, WeightReader
from regraft.graph.onnx.value import NodeValue, OnnxValue
from regraft.graph.value import Value


def graphs_of_model(
    model: onnx.ModelProto, read_weight: WeightReader | None = None
) -> list[tuple[str, OnnxGraph]]:
    """Each outermost graph, with its name. Reading changes nothing in `model`."""
    scope, defaults = Scope(model.opset_import, read_weight), inference.defaults_of(model)
    types = infer_types(model)
    graph = OnnxGraph(model.graph, scope, types.graph, defaults=defaults)
    found, calls = [("main", graph)], defaultdict(list)
    for function in callers_first(model.functions):
        for value in (value for each in found[-1][1].with_inner() for value in each.values):
            if isinstance(value, NodeValue):
                calls[callee(value.proto)].append(value.operands)
        own, sites = Scope(function.opset_import, read_weight), calls[identity(function)]
        given = {name: _common_type(sites, at, own) for at, name in enumerate(function.input)}
        body = OnnxGraph(function, own, None, given=given, trusts_stated=types.trusts_functions)
        found.append((function.name, body))
    return found


def _common_type(sites: Sequence[Sequence[Value]], at: int, scope: Scope) -> Type:
    """What is true of one argument at every call of a function."""
    passed = [
        x for each in sites for x in each[at : at + 1] if isinstance(x, OnnxValue) and x.dtype
    ]
    if len(passed) < len(sites) or len({x.dtype for x in passed}) != 1:
        return UNKNOWN
    (common := onnx.TypeProto()).CopyFrom(passed[0].type.proto)
    if len({x.rank for x in passed}) > 1:
        common.tensor_type.ClearField("shape")
    for axis, size in enumerate(common.tensor_type.shape.dim):
        if any(x.type.proto.tensor_type.shape.dim[axis] != size for x in passed):
            size.Clear()
    return scope.type(common)
