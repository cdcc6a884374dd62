"""A value of an ONNX graph, and what the values of one function body share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from tvm import relax, tirx

from regraft.graph.conditions import Inexpressible
from regraft.graph.onnx.schemas import OnnxOperator, Version, standard
from regraft.graph.sizes import SizeContext, tensor_type
from regraft.graph.value import ABSENT, Value
from regraft.indexing.integers.algebra import Index, Shape
from regraft.ir.expressions import CONSTANT

Array = NDArray[Any]
WeightReader = Callable[[onnx.TensorProto], Array]
"""Reads a tensor that is stored outside the model."""


class Scope(SizeContext):
    """The opsets of a model or of one of its functions, and the sizes that it names."""

    def __init__(
        self, opsets: Iterable[onnx.OperatorSetIdProto], read_weight: WeightReader | None = None
    ) -> None:
        super().__init__()
        self.opsets = {standard(each.domain): each.version for each in opsets}
        self.read_weight = read_weight
        self.inferred: dict[object, list[onnx.TypeProto | None]] = {}
        """The types of the outputs of nodes, since many nodes are alike."""
        self._named: dict[str, Index] = {}

    def opset_for(self, operator: OnnxOperator) -> int:
        """The version of the operator's domain, or the one to import if the model has none."""
        newest = operator.versions[0].schema.since_version if operator.versions else 1
        return self.opsets.get(operator.domain, newest)

    def size(self, dim: onnx.TensorShapeProto.Dimension) -> Index:
        """Sizes with one name are equal. One without a name is equal to no other."""
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        name = dim.dim_param.strip("?")
        if not name or name not in self._named:
            self.sizes[variable := tirx.Var(name or "size", "int64")] = None
            self._named[name] = self.index(variable)
        return self._named[name]


class OnnxValue(Value):
    """A tensor of an ONNX graph, or the outputs of a node together, as a tuple."""

    is_onnx = True
    scope: Scope
    name = ""
    """Empty for a new value, until it takes the place of an old one or is written."""

    def __init__(
        self, op: str, inputs: Sequence[Value], scope: Scope, ty: onnx.TypeProto | None, name: str
    ) -> None:
        super().__init__(op, (), None, None if op in (CONSTANT, ABSENT) else name, scope)
        self.inputs, self.name, self.type = list(inputs), name, ty

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        return {}

    @cached_property
    def known_shape(self) -> Shape | None:
        if self.type is None or not self.type.tensor_type.HasField("shape"):
            return None
        return tuple(map(self.scope.size, self.type.tensor_type.shape.dim))

    @property
    def rank(self) -> int | None:
        return None if self.known_shape is None else len(self.known_shape)

    @cached_property
    def dtype(self) -> str:
        return dtype_named(0 if self.type is None else self.type.tensor_type.elem_type)

    @property
    def is_tuple(self) -> bool:
        return False

    @cached_property
    def ty(self) -> relax.Type:
        if self.is_tuple or self.dtype in ("", "object"):
            return relax.ObjectType()
        if self.known_shape is None:
            return relax.TensorType(None, self.dtype)
        return tensor_type(self.known_shape, self.dtype)

    def take_type(self, ty: onnx.TypeProto | None) -> None:
        self.type = ty
        for derived in ("known_shape", "dtype", "ty"):
            self.__dict__.pop(derived, None)


class Constant(OnnxValue):
    """An initialiser, the output of a Constant node, or an array that is neither yet."""

    node: onnx.NodeProto | None = None

    def __init__(self, data: onnx.TensorProto | Array, scope: Scope, name: str = "") -> None:
        super().__init__(CONSTANT, (), scope, None, name)
        del self.type  # Most weights are never asked for it.
        self.data = data
        if isinstance(data, np.ndarray):
            self.known_shape, self.dtype = data.shape, _dtype_name(data.dtype)
        else:
            self.known_shape, self.dtype = tuple(data.dims), dtype_named(data.data_type)

    @cached_property
    def type(self) -> onnx.TypeProto:  # type: ignore[override]
        return tensor_type_proto(self.dtype, self.known_shape)

    @property
    def size(self) -> int:
        return self.data.size if isinstance(self.data, np.ndarray) else math.prod(self.data.dims)

    @property
    def is_external(self) -> bool:
        return not isinstance(self.data, np.ndarray) and bool(self.data.external_data)

    @property
    def array(self) -> Array:
        if isinstance(self.data, np.ndarray):
            array = self.data.view()
        elif not self.is_external:
            array = numpy_helper.to_array(self.data)
        elif self.scope.read_weight:
            array = self.scope.read_weight(self.data)
        else:
            raise Inexpressible(f"`{self.name}` is in another file; load it, or give `base_dir`")
        array.flags.writeable = False
        return array

    def tensor(self, name: str) -> onnx.TensorProto:
        return numpy_helper.from_array(self.array, name)

    def is_same_constant(self, other: Value) -> bool:
        assert isinstance(other, Constant)
        if (self.known_shape, self.dtype) != (other.known_shape, other.dtype):
            return False
        if (self.is_external or other.is_external) and not self.scope.read_weight:
            return False
        if self.dtype == "object":
            return np.array_equal(self.array, other.array)
        return self.array.tobytes() == other.array.tobytes()


class NodeValue(OnnxValue):
    """What a node computes. Its operands are those of the operator's newest version."""

    proto: onnx.NodeProto
    operator: OnnxOperator
    version: Version | None
    operand_count: int
    """The inputs after the operands are only for `wired` and `captured`."""
    wired: Sequence[int]
    """Where among the inputs each input of `proto` is."""
    captured: Mapping[str, int] = {}
    """Where among the inputs each value is that the node's graphs read from outside."""
    fields: Sequence[onnx.TypeProto | None] | None = None
    """The type of each output, if the value is a tuple."""
    is_new = False
    is_heir = False
    """Whether it is new, and computes what its origin did."""
    origin: onnx.NodeProto | None = None
    """For a new node, the one that it replaces or helps to."""

    @property
    def operands(self) -> list[Value]:
        return self.inputs[: self.operand_count]

    @property
    def is_tuple(self) -> bool:
        return self.fields is not None


def tensor_type_proto(dtype: str, shape: Sequence[Any] | None) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


@cache
def dtype_named(element_type: int) -> str:
    is_known = element_type in helper.get_all_tensor_dtypes()
    return str(helper.tensor_dtype_to_np_dtype(element_type)) if is_known else ""


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return "object" if dtype.kind in "OSU" else str(dtype)
