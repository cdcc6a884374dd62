"""The types of all the values of a model: those that it states, and those that onnx infers.

What a model states was mostly inferred by its exporter, and so is wrong where that inference is:
after an input whose default it took for a constant, and after a pool whose windows it miscounts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import onnx

from regraft.graph.onnx import inference
from regraft.graph.onnx.functions import nodes_in, specialise_calls, through_calls


class ModelTypes(NamedTuple):
    graph: onnx.GraphProto
    """The main graph, perhaps without its weights, with the types that hold for every input."""
    trusts_functions: bool
    """Whether the types that the model's functions state can be relied on."""


def infer_types(model: onnx.ModelProto) -> ModelTypes:
    defaults = inference.defaults_of(model)
    has_pool_in_function = any(map(inference.may_have_ceil_mode, nodes_in(*model.functions)))
    if not defaults and not has_pool_in_function and _states_every_shape(model.graph):
        return ModelTypes(model.graph, trusts_functions=True)  # Only saves time.
    copy = inference.without_weights(model)
    if has_pool_in_function:
        specialise_calls(copy)
    pools = list(filter(inference.is_miscounted, nodes_in(copy.graph, *copy.functions)))
    stored = model.graph.initializer
    short = {each.name for each in stored if each.name in defaults and inference.is_short(each)}
    if is_suspect := bool(short or pools):
        _forget_sizes(copy, short)
    for pool in pools:
        pool.CopyFrom(inference.stand_in(pool))
    try:
        graph = onnx.shape_inference.infer_shapes(copy, data_prop=True).graph
    except inference.INVALID:  # What the model states remains.
        graph = copy.graph
    return ModelTypes(graph, trusts_functions=not is_suspect)


def _states_every_shape(graph: onnx.GraphProto) -> bool:
    """Whether the graph states a shape that can be trusted for each value, as new exports do."""
    if len(graph.value_info) + len(graph.output) < len(graph.node):
        return False
    stated = {
        x.name for x in (*graph.value_info, *graph.output) if x.type.tensor_type.HasField("shape")
    }
    return all(
        node.op_type not in inference.HAVE_GRAPHS
        and stated.issuperset(node.output[:])
        and not inference.is_miscounted(node)
        for node in graph.node
    )


def _forget_sizes(model: onnx.ModelProto, defaults: Set[str]) -> None:
    """Clears the stated sizes that may have been inferred from `defaults` or a miscounted pool."""
    nodes = list(nodes_in(model.graph))
    dependents = _dependents(nodes)
    pools = filter(through_calls(model, inference.is_miscounted), nodes)
    wrong_sizes = _downstream(dependents, [*defaults, *_defined_by(*pools)]) - defaults
    squeezes = filter(through_calls(model, _drops_unit_axes), nodes)
    wrong_ranks = _downstream(dependents, wrong_sizes.intersection(_defined_by(*squeezes)))
    for graph in inference.graphs_in(model.graph):
        inputs = () if graph is model.graph else graph.input
        for info in (*inputs, *graph.value_info, *graph.output):
            if info.name in wrong_sizes:
                _clear(info.type, keeps_rank=info.name not in wrong_ranks)
    for function in model.functions:  # Its graphs are inferred anew at each call.
        _, *inner = inference.graphs_in(function)
        for info in (x for each in inner for x in (*each.input, *each.value_info, *each.output)):
            _clear(info.type, keeps_rank=False)


def _defined_by(*nodes: onnx.NodeProto) -> list[str]:
    """The names of the nodes' outputs, and of the inputs of their graphs."""
    inner = [x.name for node in nodes for body in inference.subgraphs(node) for x in body.input]
    return [name for node in nodes for name in node.output[:] if name] + inner


def _dependents(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[list[str]]]:
    """For each name, what each node that reads it defines. A node reads its graphs' outputs too."""
    dependents = defaultdict(list)
    for node in nodes:
        defined = _defined_by(node)
        returned = [each.name for body in inference.subgraphs(node) for each in body.output]
        for name in node.input[:] + returned:
            dependents[name].append(defined)
    return dependents


def _downstream(dependents: Mapping[str, Sequence[list[str]]], names: Iterable[str]) -> set[str]:
    """`names`, and all that depend on them, in whatever order the nodes are."""
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for defined in dependents.get(name, ()):
                pending += defined
    return found


def _drops_unit_axes(node: onnx.NodeProto) -> bool:
    """Whether it is a Squeeze without axes, whose rank depends on the sizes of its input."""
    return node.op_type == "Squeeze" and not node.attribute and not any(node.input[1:])


def _clear(stated: onnx.TypeProto, keeps_rank: bool) -> None:
    """Clears the sizes of a tensor, or of the tensors in a sequence or an optional."""
    while (kind := stated.WhichOneof("value")) in ("sequence_type", "optional_type"):
        stated = getattr(stated, kind).elem_type
    for size in stated.tensor_type.shape.dim:
        size.Clear()
    if kind == "tensor_type" and not keeps_rank:
        stated.tensor_type.ClearField("shape")
