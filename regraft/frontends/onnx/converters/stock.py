"""Calls TVM's own converters, one node at a time, where they are known to be right."""

import functools
import warnings
from typing import Any

import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from regraft.frontends import arrays
from regraft.frontends.arithmetic import accumulator
from regraft.frontends.builder import Builder, Expr, constant
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.values import Node, Value

# TVM looks converters up by name alone, but these were written for ONNX Runtime's own operators.
_MICROSOFT = {"BiasGelu", "FastGelu", "MatMulInteger16"}
# ONNX's own definition of these gets the corner cases right.
_BETTER_DEFINED = {"DynamicQuantizeLinear", "MeanVarianceNormalization", "RMSNormalization"}
# Relax has no optional values, and the others are not ONNX's operators of that name.
_UNUSABLE = {
    *("AllClassNMS", "Attention", "EmbedLayerNormalization", "Optional", "SkipLayerNormalization"),
}
_LEFT_ALONE = _MICROSOFT | _BETTER_DEFINED | _UNUSABLE
_WITHOUT_EFFECT = {"consumed_inputs", "is_test", "momentum", "stash_type", "storage_order"}


class _Attributes(dict[str, Any]):
    """Notes which attributes a converter looks at. TVM ignores those that it does not know."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__(attributes)
        self.unread = set(attributes)

    def __contains__(self, name: object) -> bool:
        self.unread.discard(name)
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


@functools.cache
def _converters() -> dict[str, Any]:
    return dict(onnx_frontend._get_convert_map())


def knows(domain: str, op: str) -> bool:
    if domain == "com.microsoft":
        return op in _MICROSOFT or op == "Gelu"
    return domain == "" and op in _converters() and op not in _LEFT_ALONE


def convert(b: Builder, node: Node) -> list[Expr]:
    dtype = node.value(0).dtype if node.has(0) else ""
    wide = accumulator(dtype)
    inputs = [x and _operand(b, x, wide if x.dtype == dtype else x.dtype) for x in node.inputs]
    result = _call(b, node, inputs)
    is_tuple = isinstance(result.ty, relax.TupleType)
    items = [b.emit(result[i]) for i in range(len(result.ty.fields))] if is_tuple else [result]
    if wide == dtype:
        return items
    return [arrays.cast(b, x, dtype) if Value.of(x).dtype == wide else x for x in items]


def _operand(b: Builder, value: Value, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value.literal(b)
    if value.constant is not None and value.constant.size <= 16:  # It may be read as an option.
        return constant(value.constant, dtype)
    return arrays.cast(b, value.literal(b), dtype)


def _call(b: Builder, node: Node, inputs: list[Expr | None]) -> Expr:
    attrs = _Attributes(onnx_frontend.ONNXGraphImporter._parse_attr(None, node.proto.attribute))
    attrs["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}
    if node.op in ("AveragePool", "Conv", "LpPool", "MaxPool") and "auto_pad" in attrs:
        attrs["pads"] = explicit_pads(b, node)
        del attrs["auto_pad"]
    converter = _converters()[node.op].get_converter(node.opset)
    with warnings.catch_warnings(action="ignore"):
        result = b.emit(converter(b.bb, onnx_frontend.onnx_input(inputs), attrs, [{}, {}]))
    ignored = [name for name in attrs.unread - _WITHOUT_EFFECT if not _is_default(node, name)]
    if ignored:
        raise ModelError(f"the attribute {', '.join(sorted(ignored))} is not supported")
    return result


def _is_default(node: Node, name: str) -> bool:
    if node.proto.domain == "com.microsoft":
        return not node.attrs[name]
    attribute = onnx.defs.get_schema(node.op, node.opset).attributes.get(name)
    if attribute is None or not attribute.default_value.name:
        return False
    default = onnx.helper.get_attribute_value(attribute.default_value)
    return bool(node.attrs[name] == (default.decode() if isinstance(default, bytes) else default))


def explicit_pads(b: Builder, node: Node) -> list[int]:
    """The widths that `auto_pad` stands for. TVM gets them wrong with dilations or strides."""
    mode, lengths = node.attrs.get("auto_pad", "NOTSET"), node.value(0).shape[2:]
    ones, none = [1] * len(lengths), [0] * 2 * len(lengths)
    if not mode.startswith("SAME"):
        return none if mode == "VALID" else list(node.attrs.get("pads", none))
    kernel = node.attrs.get("kernel_shape") or node.value(1).shape[2:]
    steps, gaps = node.attrs.get("strides", ones), node.attrs.get("dilations", ones)
    totals = [
        b.most((size - 1) * gap - (length - 1) % step, 0)
        for length, size, step, gap in zip(lengths, kernel, steps, gaps, strict=True)
    ]
    if not all(isinstance(total, int) for total in totals):
        raise ModelError("its padding depends on a symbolic size; fix the size of the input")
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less
