"""The values and nodes of an ONNX graph, as its converters see them."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import tvm
from onnx.external_data_helper import uses_external_data

from regraft.describing.uniform import is_uniform
from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, constant, dims, dtype_of, with_name
from regraft.frontends.errors import ModelError
from regraft.indexing.reference import Array

_PACKED = re.compile(r"u?int[24]|float[46]_.*")


@dataclass(eq=False)
class Value:
    """A tensor. ONNX computes shapes as tensors, so the elements are kept wherever they are known.

    `elements` is an array of objects when some of them are symbolic sizes.
    """

    dtype: str
    elements: Array | None = None
    expr: Expr | None = None
    source: "Node | None" = None
    name: str = ""
    """The initialiser's name, if it is one."""

    @staticmethod
    def of(expr: Expr) -> "Value":
        if isinstance(expr, tvm.ir.GenericConst):
            return Value(dtype_of(expr), _elements_of(expr), expr)
        return Value(dtype_of(expr) if arrays.is_tensor(expr) else "sequence", expr=expr)

    @staticmethod
    def known(elements: Any, dtype: str) -> "Value":
        """From an array, a number, or a list of sizes."""
        if not isinstance(elements, np.ndarray | np.generic):
            elements = np.fromiter(elements, object)
        if elements.dtype == object and not all(isinstance(n, int) for n in elements.flat):
            return Value(dtype, elements)
        return Value(dtype, np.asarray(elements, dtype))

    @staticmethod
    def stored(tensor: onnx.TensorProto) -> "Value":
        if uses_external_data(tensor):
            raise ModelError("its external weights are not loaded; give regraft.load the file")
        elements = onnx.numpy_helper.to_array(tensor)
        return Value(dtype_named(tensor.data_type), elements, name=tensor.name)

    @property
    def constant(self) -> Array | None:
        return None if self.elements is None or self.elements.dtype == object else self.elements

    @property
    def shape(self) -> list[Size]:
        return dims(self.expr) if self.elements is None else list(self.elements.shape)

    def tensor(self, b: Builder) -> Expr:
        refuse_packed(self.dtype)
        if self.constant is not None and _is_filled(self.constant):
            fill = constant(self.constant.flat[0] if self.constant.size else 0, self.dtype)
            return b.once((self, "filled"), lambda: arrays.full(b, self.shape, fill, self.dtype))
        return self.literal(b)

    def unpacked(self, b: Builder) -> Expr:
        """The tensor, with a byte or more for each element of a constant that ONNX packs."""
        if self.constant is None or not _PACKED.fullmatch(self.dtype):
            return self.tensor(b)
        wider = "float16" if "float" in self.dtype else "int8"
        return b.once((self, "unpacked"), lambda: constant(self.constant, wider))

    def literal(self, b: Builder) -> Expr:
        """The tensor, as a Relax constant if it is known."""
        refuse_packed(self.dtype)
        if self.expr is None and self.constant is not None:
            self.expr = with_name(constant(self.constant, self.dtype), self.name)
            self.elements = _elements_of(self.expr)
        if self.expr is not None or self.elements is None:
            return self.expr
        sizes = arrays.from_sizes(b, list(self.elements.flat))
        return arrays.cast(b, arrays.reshape(b, sizes, self.shape), self.dtype)


def _elements_of(stored: Expr) -> Array:
    """A constant's elements, in its own memory if possible, so that weights are held once."""
    is_shared = np.dtype(dtype_of(stored)).isbuiltin == 1 and 0 not in stored.value.shape
    return np.from_dlpack(stored.value) if is_shared else np.asarray(stored.value.numpy())


def _is_filled(array: Array) -> bool:
    """Whether a tensor of some size repeats one value, as when an exporter folds `zeros_like`."""
    if array.size <= 16:
        return array.size == 0  # TVM cannot read an empty constant back from an executable.
    return is_uniform(array)


@dataclass(eq=False)
class Node:
    """One operator, with its inputs resolved. An omitted input is None."""

    proto: onnx.NodeProto
    inputs: list[Value | None]
    opset: int
    b: Builder

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}
        return {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int) -> Value:
        value = self.inputs[position] if self.has(position) else None
        if value is None:
            raise ModelError(f"input {position} is missing")
        return value

    def tensor(self, position: int) -> Expr:
        return self.value(position).tensor(self.b)

    def scalar(self, position: int) -> Expr:
        """An input with one element, as a tensor of rank zero."""
        value = self.value(position)
        if value.constant is not None and value.constant.size == 1:
            return constant(value.constant.reshape(()), value.dtype)
        return arrays.reshape(self.b, self.tensor(position), [])

    def tensors(self) -> list[Expr]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def axis(self, default: int) -> int:
        return arrays.axis_of(self.attrs.get("axis", default), len(self.value(0).shape))

    def axes(self, position: int) -> list[int] | None:
        """The axes: an attribute in older operator sets, a constant input in newer ones."""
        if not self.has(position):
            return self.attrs.get("axes")
        if arrays.is_empty(self.value(position).shape):
            return []
        if (axes := self.value(position).constant) is None:
            raise ModelError("the axes are known only when the model runs")
        return [int(axis) for axis in axes.flat]


Converted = Expr | Value
Converter = Callable[[Builder, Node], Converted | Sequence[Converted]]
Run = Callable[[onnx.GraphProto, list[Value]], list[Value]]
"""Emits a branch or a loop's body on these arguments."""

CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def emitted(b: Builder, results: Any) -> list[Value]:
    """A converter's result or results, as values."""
    return [
        each if isinstance(each, Value) else Value.of(b.shaped(b.emit(each)))
        for each in (results if isinstance(results, list) else [results])
    ]


def require_whole(model: onnx.ModelProto) -> None:
    if not model.graph.output or not model.opset_import:
        raise ModelError("the ONNX model has no outputs or no operator set; it may be truncated")


def dtype_named(element_type: int) -> str:
    name = str(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if name.startswith(("object", "complex")):
        raise ModelError(
            f"{onnx.TensorProto.DataType.Name(element_type)} tensors are not supported"
        )
    return name


def refuse_packed(dtype: str) -> None:
    if _PACKED.fullmatch(dtype):
        raise ModelError(f"{dtype} is supported only for weights that are cast or dequantised")


def all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return nodes + [node for graph in graphs_within(nodes) for node in graph.node]


def graphs_within(nodes: "list[onnx.NodeProto]") -> Iterator[onnx.GraphProto]:
    """The branches and loop bodies of the nodes, at every depth."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from graphs_within(list(attribute.g.node))
