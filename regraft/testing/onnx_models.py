"""What the assertions need of an ONNX model: a canonical text, and its signature."""

import zlib
from collections.abc import Container, Iterator, Mapping
from operator import itemgetter

import numpy as np
import onnx
from tvm import relax

from regraft.graph.attributes import meaning_of
from regraft.graph.graph import in_order
from regraft.graph.onnx.graph import OnnxGraph, names_of
from regraft.graph.onnx.inference import defaults_of
from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.types import Scope
from regraft.graph.onnx.value import Constant, NodeValue, OnnxValue
from regraft.graph.value import INPUT, Value
from regraft.tvm_helpers.expressions import TUPLE_ITEM

_MOST_SHOWN = 8


def text_of(model: onnx.ModelProto) -> str:
    """A line for each node, the same for models that differ only in names and in spelling."""
    graphs = graphs_of_model(model)
    return "\n".join(line for name, graph in graphs for line in _lines(name, graph, {}, ""))


def _lines(title: str, graph: OnnxGraph, outer: Mapping[str, str], indent: str) -> Iterator[str]:
    inputs = {name: f"in{len(indent)}_{at}" for at, name in enumerate(names_of(graph.proto.input))}
    names: dict[Value, str] = {}
    count = 0
    yield f"{indent}{title}:"
    for value in in_order(graph.result.inputs, skip=lambda _: False):
        if not isinstance(value, NodeValue):
            names[value] = _leaf(value, names, {**outer, **inputs})
            continue
        names[value], count = f"v{len(indent)}_{count}", count + 1
        yield f"{indent}  {names[value]} = {value.op}({', '.join(_arguments(value, names))})"
        captured = {name: names[value.inputs[at]] for name, at in value.captured.items()}
        labels = [
            x.name for x in value.proto.attribute for _ in ([x.g] * x.HasField("g") or x.graphs)
        ]
        for label, body in sorted(
            zip(labels, graph.inner.get(value, ()), strict=True), key=itemgetter(0)
        ):
            yield from _lines(label, body, captured, indent + "    ")
    yield f"{indent}  return {', '.join(names[each] for each in graph.result.inputs)}"


def _leaf(value: Value, names: Mapping[Value, str], given: Mapping[str, str]) -> str:
    if value.op == TUPLE_ITEM:
        return f"{names[value.inputs[0]]}[{value.attrs['index']}]"
    if not isinstance(value, Constant):
        return given.get(value.name, value.name) or "None"
    if value.is_external:
        return value.name
    array = value.array
    is_shown = array.size <= _MOST_SHOWN or array.dtype == object
    elements = array.tolist() if is_shown else f"checksum {zlib.crc32(array.tobytes()):x}"
    return f"{value.dtype}{list(array.shape)}({elements})"


def _arguments(node: NodeValue, names: Mapping[Value, str]) -> Iterator[str]:
    tensors = [names[each] for each in node.operands[: node.operator.tensor_count]]
    yield from sorted(tensors) if node.operator.is_commutative else tensors
    for name, written in sorted(node.attrs.items()):
        meaning = meaning_of(node, name)
        if isinstance(written, Value):
            yield f"{name}={names[written]}"
        elif isinstance(written, onnx.AttributeProto):
            yield f"{name}=@{written.ref_attr_name}"
        elif not isinstance(written, onnx.GraphProto):
            normal = meaning.whole(written)
            yield f"{name}={np.float32(normal) if isinstance(normal, float) else normal!r}"


def signature_of(model: onnx.ModelProto, fed: Container[str] = ()) -> relax.Function:
    """A Relax function with the inputs that `model` requires, and its optional ones in `fed`."""
    scope, defaults = Scope(model.opset_import), defaults_of(model)
    stored = {each.name for each in model.graph.initializer}
    parameters = []
    for info in model.graph.input:
        if info.name not in stored or (info.name in defaults and info.name in fed):
            value = OnnxValue(INPUT, [], scope, scope.type(info.type), info.name)
            parameters.append(relax.Var(info.name, value.ty))
    return relax.Function(parameters, relax.Tuple([]), relax.TupleType([]))
