"""The types of ONNX values, and what else the graphs of one model or function share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from tvm import tirx

from regraft.graph.folding import Array
from regraft.graph.onnx.schemas import OnnxOperator, Version, operator_of, standard
from regraft.graph.sizes import SizeContext
from regraft.indexing.integers.algebra import Index, Shape

WeightReader = Callable[[onnx.TensorProto], Array]
"""Reads a tensor that is stored outside the model."""


@functools.cache
def dtype_named(element_type: int) -> str:
    is_known = element_type in helper.get_all_tensor_dtypes()
    return str(helper.tensor_dtype_to_np_dtype(element_type)) if is_known else ""


@functools.cache
def element_type(spelling: Any) -> Any:
    """ONNX's number for a dtype. A number stands for itself."""
    if spelling is None or isinstance(spelling, int):
        return spelling
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(spelling)))


class Type:
    """What is known of a value. Equal types are one object, so each is taken apart only once."""

    def __init__(self, proto: onnx.TypeProto, size: Callable[[Any], Index]) -> None:
        self.proto, self._size = proto, size
        self.dtype = dtype_named(proto.tensor_type.elem_type)
        self.is_known = proto.WhichOneof("value") is not None

    @functools.cached_property
    def shape(self) -> Shape | None:
        tensor = self.proto.tensor_type
        return tuple(map(self._size, tensor.shape.dim)) if tensor.HasField("shape") else None


UNKNOWN = Type(onnx.TypeProto(), lambda _: 0)


class Scope(SizeContext):
    """The opsets of a model or of one of its functions, its types, and the sizes that it names."""

    def __init__(
        self, opsets: Iterable[onnx.OperatorSetIdProto], read_weight: WeightReader | None = None
    ) -> None:
        super().__init__()
        self.opsets = {standard(each.domain): each.version for each in opsets}
        self.read_weight = read_weight
        self.memo: dict[object, Any] = {}
        """Caches the forms and types of the nodes that rules build, most of which are alike."""
        self.definition = functools.cache(self._definition)
        self.static_type = functools.cache(self._static_type)
        self._types: dict[bytes, Type] = {b"": UNKNOWN}
        self._named: dict[str, Index] = {}

    def opset_for(self, operator: OnnxOperator) -> int:
        """The version of the operator's domain, or the one to import if the model has none."""
        if operator.domain in self.opsets:
            return self.opsets[operator.domain]
        return operator.versions[0].schema.since_version if operator.versions else 1

    def _definition(self, op_type: str, domain: str) -> tuple[OnnxOperator, Version | None]:
        operator = operator_of(op_type, domain)
        return operator, operator.version(self.opset_for(operator))

    def type(self, proto: onnx.TypeProto) -> Type:
        if known := self._types.get(key := proto.SerializeToString()):
            return known
        made = Type(proto, self._size)
        if all(_is_stated(size) or _name_of(size) for size in proto.tensor_type.shape.dim):
            self._types[key] = made  # A size without a name is equal to no other.
        return made

    def _static_type(self, element_type: int, shape: Sequence[int]) -> Type:
        return self.type(helper.make_tensor_type_proto(element_type, shape))

    def _size(self, size: onnx.TensorShapeProto.Dimension) -> Index:
        if _is_stated(size):
            return int(size.dim_value)
        if not (name := _name_of(size)) or name not in self._named:
            self.sizes[variable := tirx.Var(name or "size", "int64")] = None
            self._named[name] = self.index(variable)
        return self._named[name]


def _is_stated(size: onnx.TensorShapeProto.Dimension) -> bool:
    return size.HasField("dim_value") and size.dim_value >= 0


def _name_of(size: onnx.TensorShapeProto.Dimension) -> str:
    return size.dim_param.strip("?")
