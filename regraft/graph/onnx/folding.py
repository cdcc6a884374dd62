"""The elements of an ONNX value that is computed from constants alone."""

import math

import numpy as np
import onnx

from regraft.graph.folding import MOST_STEPS, fill_of, fold
from regraft.graph.graph import in_order
from regraft.graph.onnx.types import Array
from regraft.graph.onnx.value import Constant, NodeValue, OnnxValue
from regraft.graph.value import ABSENT, Value

_VIEWS = ("Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Only operators whose every bit IEEE 754 prescribes, so that folding changes no result.
_FOLDED = frozenset(
    [
        *_VIEWS,
        *("Cast", "CastLike", "Concat", "ConstantOfShape", "Gather", "Range", "Shape", "Trilu"),
        *("Abs", "Add", "Div", "Equal", "Mul", "Neg", "Sqrt", "Sub", "Where"),
    ]
)


def _sources(value: Value) -> list[Value]:
    """The inputs whose elements are read."""
    if not isinstance(value, NodeValue) or value.op == "Shape":
        return []
    return value.inputs[:1] if value.op == "CastLike" else value.arguments


def _can_evaluate(value: Value) -> bool:
    if not isinstance(value, NodeValue):
        return isinstance(value, Constant) or value.op == ABSENT
    if value.op not in _FOLDED or any(x.ref_attr_name for x in value.proto.attribute):
        return False
    if value.op == "Shape":
        shape = value.inputs[0].known_shape
        return shape is not None and all(isinstance(size, int) for size in _shown(value, shape))
    if value.op == "CastLike":
        return bool(value.inputs[1].dtype)
    return value.op not in ("Div", "Range") or ("float" in value.dtype) == (value.op == "Div")


def _shown(shape_of: Value, shape: tuple[object, ...]) -> tuple[object, ...]:
    return shape[shape_of.attrs["start"] : shape_of.attrs["end"]]


@fold.register
def _fold(value: OnnxValue) -> Array | None:
    if isinstance(value, Constant):
        return value.array
    steps: list[Value] = [value]
    for each in steps:
        if not _can_evaluate(each) or len(steps) > MOST_STEPS:
            return None
        steps += [source for source in _sources(each) if source not in steps]
    results: dict[Value, Array | None] = {}
    try:
        for step in in_order([value], skip=lambda each: each not in steps):
            is_node = isinstance(step, NodeValue)
            results[step] = _evaluated(step, results) if is_node else step.array
    except (IndexError, ValueError, RuntimeError, TypeError):  # It fails in every run.
        return None
    if (array := results[value]) is not None:
        array.flags.writeable = False
    return array


def _evaluated(node: Value, results: dict[Value, Array | None]) -> Array:
    from onnx.reference import ReferenceEvaluator  # It is slow to import.

    assert isinstance(node, NodeValue)
    if node.op == "Shape":
        return np.array(_shown(node, node.inputs[0].known_shape or ()), "int64")
    arrays = [results[each] for each in _sources(node)]
    if node.op == "CastLike":
        arrays.append(np.zeros((), node.inputs[1].dtype))
    names = ["" if each is None else f"x{at}" for at, each in enumerate(arrays)]
    alone = onnx.NodeProto(
        op_type=node.op, input=names, output=["y"], attribute=node.proto.attribute
    )
    graph = onnx.GraphProto(node=[alone], output=[onnx.ValueInfoProto(name="y")])
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(graph, opsets={"": node.scope.opset_for(node.operator)})
        return np.array(evaluator.run(None, dict(zip(names, arrays, strict=True)))[0])  # type: ignore


@fill_of.register
def _fill_of(value: OnnxValue) -> Array | None:
    source: Value = value
    while source.op in _VIEWS:
        source = source.operands[0]
    if source.op == "ConstantOfShape":
        fill = source.attrs["value"]
        return np.asarray(np.float32(0) if fill is None else fill) if _is_number(fill) else None
    array = None if source is value else fold(source)
    return array.reshape(()) if array is not None and math.prod(array.shape) == 1 else None


def _is_number(fill: object) -> bool:
    return fill is None or isinstance(fill, np.generic)
