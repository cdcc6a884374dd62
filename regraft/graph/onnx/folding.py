"""The elements of an ONNX value that is computed from constants alone."""

import numpy as np
import onnx

from regraft.graph.folding import Array, fill_of, fold, steps_to
from regraft.graph.onnx.evaluation import evaluated
from regraft.graph.onnx.value import Constant, NodeValue, OnnxValue
from regraft.graph.sizes import static
from regraft.graph.value import ABSENT, Value
from regraft.indexing.integers.algebra import Shape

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
        return shape is not None and static(_part_given(value, shape)) is not None
    if value.op == "CastLike":
        return bool(value.inputs[1].dtype)
    return value.op not in ("Div", "Range") or ("float" in value.dtype) == (value.op == "Div")


def _part_given(shape_of: Value, shape: Shape) -> Shape:
    """The part of its operand's `shape` that a Shape node gives."""
    return shape[shape_of.attrs["start"] : shape_of.attrs["end"]]


@fold.register
def _fold(value: OnnxValue) -> Array | None:
    if isinstance(value, Constant):
        return value.array
    results: dict[Value, Array | None] = {}
    for step in steps_to(value, _can_evaluate, _sources):
        if not isinstance(step, NodeValue):
            results[step] = step.array
        elif outputs := _outputs(step, results):
            results[step] = outputs[0].view()
        else:  # It fails in every run.
            return None
    if (array := results.get(value)) is not None:
        array.flags.writeable = False
    return array


def _outputs(node: NodeValue, results: dict[Value, Array | None]) -> list[Array]:
    if node.op == "Shape":
        return [np.array(_part_given(node, node.inputs[0].known_shape or ()), "int64")]
    arrays = [results[each] for each in _sources(node)]
    if node.op == "CastLike":
        arrays.append(np.zeros((), node.inputs[1].dtype))
    alone = onnx.NodeProto(op_type=node.op, output=["y"], attribute=node.proto.attribute)
    return evaluated(alone, node.scope.opset_for(node.operator), arrays)


@fill_of.register
def _fill_of(value: OnnxValue) -> Array | None:
    source: Value = value
    while source.op in _VIEWS:
        source = source.operands[0]
    if source.op == "ConstantOfShape":
        fill = source.attrs["value"]
        fill = np.float32(0) if fill is None else fill
        return np.asarray(fill) if isinstance(fill, np.generic) else None
    array = None if source is value else fold(source)
    return array.reshape(()) if array is not None and array.size == 1 else None
