"""The values of an ONNX graph."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from tvm import relax

from regraft.graph.conditions import Inexpressible
from regraft.graph.folding import Array
from regraft.graph.onnx.schemas import OnnxOperator, Version
from regraft.graph.onnx.types import UNKNOWN, Scope, Type, element_type
from regraft.graph.sizes import tensor_type
from regraft.graph.value import ABSENT, Value, serials
from regraft.indexing.integers.algebra import Shape
from regraft.tvm_helpers.expressions import CONSTANT, TUPLE_ITEM

_STORED_AS_IN_NUMPY = {"float32": "<f4", "int64": "<i8"}
"""The common dtypes, which are quicker to read without onnx's general function."""


class OnnxValue(Value):
    """A tensor of an ONNX graph, or the outputs of a node together, as a tuple.

    A new value has no name until it takes the place of an old one, or is written.
    """

    is_onnx, is_tuple = True, False
    scope: Scope
    name, expr, var = "", None, ""

    def __init__(
        self, op: str, inputs: list[Value], scope: Scope, ty: Type = UNKNOWN, name: str = ""
    ) -> None:
        self.op, self.inputs, self.scope, self.type, self.name = op, inputs, scope, ty, name
        self.readers, self.serial = {}, next(serials)

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {}

    @property
    def known_shape(self) -> Shape | None:
        return self.type.shape

    @property
    def rank(self) -> int | None:
        return None if (shape := self.type.shape) is None else len(shape)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ty(self) -> relax.Type:
        if self.dtype in ("", "object"):
            return relax.ObjectType()
        if self.known_shape is None:
            return relax.TensorType(None, self.dtype)
        return tensor_type(self.known_shape, self.dtype)


class Absent(OnnxValue):
    """An optional input that a node leaves out."""

    var = None  # type: ignore[assignment]

    def __init__(self, scope: Scope) -> None:
        super().__init__(ABSENT, [], scope)


class Constant(OnnxValue):
    """An initialiser, the output of a Constant node, or an array that is neither yet."""

    var = None  # type: ignore[assignment]
    node: onnx.NodeProto | None = None

    def __init__(self, data: onnx.TensorProto | Array, scope: Scope, name: str = "") -> None:
        if isinstance(data, np.ndarray):
            ty = scope.static_type(element_type(data.dtype), data.shape)
        else:
            ty = scope.static_type(data.data_type, tuple(data.dims[:]))
        super().__init__(CONSTANT, [], scope, ty, name)
        self.data = data

    @property
    def size(self) -> int:
        return math.prod(self.type.shape or ())  # type: ignore[arg-type]

    @property
    def is_external(self) -> bool:
        return not isinstance(self.data, np.ndarray) and bool(self.data.data_location)

    @property
    def array(self) -> Array:
        if isinstance(self.data, np.ndarray):
            array = self.data.view()
        elif self.dtype in _STORED_AS_IN_NUMPY and (content := self.data.raw_data):
            array = np.frombuffer(content, _STORED_AS_IN_NUMPY[self.dtype]).reshape(
                self.data.dims[:]
            )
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
        is_unread = (self.is_external or other.is_external) and not self.scope.read_weight
        if self.type is not other.type or is_unread:
            return False
        if self.dtype == "object":
            return np.array_equal(self.array, other.array)
        return self.array.tobytes() == other.array.tobytes()


class NodeValue(OnnxValue):
    """What a node computes. Its operands are those of the operator's newest version."""

    proto: onnx.NodeProto
    """Never changed. A new node shares it with others, and the names in it mean nothing."""
    operator: OnnxOperator
    version: Version | None
    fields: Sequence[Type]
    """The type of each output."""
    operand_count: int | None = None
    """How many inputs are operands. The rest are there for `argument_places` and `captured`."""
    argument_places: Sequence[int] | None = None
    """Where among the inputs each input of `proto` is, if not at its own place."""
    captured: Mapping[str, int] = {}
    """Where among the inputs each value is that the node's graphs read from outside."""
    original_names: tuple[list[str], list[str]] | None = None
    """The names of the inputs and outputs in `proto`. None for a new node."""
    origin: onnx.NodeProto | None = None
    """For a new node, the old node whose replacement it is part of."""
    replaces_origin = False
    """Whether it computes what its origin did."""

    @property
    def operands(self) -> list[Value]:
        return self.inputs[: self.operand_count]

    @property
    def arguments(self) -> list[Value]:
        """The inputs as the node's own opset has them."""
        places = self.argument_places
        return self.inputs if places is None else [self.inputs[at] for at in places]


class Output(OnnxValue):
    """One output of a node that is a tuple."""

    def __init__(self, node: NodeValue, index: int, name: str = "") -> None:
        super().__init__(TUPLE_ITEM, [node], node.scope, node.fields[index], name)
        self.index = index

    @property
    def attrs(self) -> Mapping[str, Any]:
        return {"index": self.index}
