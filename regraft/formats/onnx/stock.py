"""Calls TVM's own converters, one node at a time, where they are known to be right."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from regraft.formats.builder import Builder, Expr, shape_expr
from regraft.formats.errors import ModelError
from regraft.formats.onnx.folding import sizes
from regraft.formats.onnx.values import Node

# TVM looks converters up by name alone, but these were written for ONNX Runtime's own operators.
_MICROSOFT = {
    *("Attention", "BiasGelu", "EmbedLayerNormalization", "FastGelu", "MatMulInteger16"),
    "SkipLayerNormalization",
}
_RETURN_A_SEQUENCE = {
    *("SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence"),
}


def _has_more_outputs(node: Node) -> bool:
    return any(node.proto.output[1:])


# Forms for which TVM's converter returns a wrong result instead of raising.
_FAULTS: dict[str, tuple[Callable[[Node], Any], str]] = {
    "Attention": (_has_more_outputs, "its present state"),
    "LayerNormalization": (_has_more_outputs, "its statistics as outputs"),
    "SkipLayerNormalization": (_has_more_outputs, "its further outputs"),
}


@functools.cache
def _converters() -> dict[str, Any]:
    return dict(onnx_frontend._get_convert_map())


def knows(domain: str, op: str) -> bool:
    if domain == "com.microsoft":
        return op in _MICROSOFT or op == "Gelu"
    return domain == "" and op in _converters() and op not in _MICROSOFT


def convert(b: Builder, node: Node) -> list[Expr]:
    is_faulty, form = _FAULTS.get(node.op, (None, ""))
    if is_faulty is not None and is_faulty(node):
        raise ModelError(f"{node.op} with {form} is not supported")
    inputs = [value and value.literal(b) for value in node.inputs]
    if node.op == "Resize" and node.has(3) and node.value(3).constant is None:
        inputs[3] = shape_expr(sizes(node, 3))
    attrs = onnx_frontend.ONNXGraphImporter._parse_attr(None, node.proto.attribute)
    attrs["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}
    converter = _converters()[node.op].get_converter(node.opset)
    with warnings.catch_warnings(action="ignore"):
        result = b.emit(converter(b.bb, onnx_frontend.onnx_input(inputs), attrs, [{}, {}]))
    if not isinstance(result.ty, relax.TupleType):
        return [result]
    items = [b.emit(result[i]) for i in range(len(result.ty.fields))]
    return [b.emit(relax.Tuple(items))] if node.op in _RETURN_A_SEQUENCE else items
