"""The inputs of a new node as values: numbers and arrays as constants, and sizes as nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from regraft.graph.conditions import Inexpressible
from regraft.graph.onnx.schemas import Formal
from regraft.graph.onnx.types import Scope
from regraft.graph.onnx.value import Absent, Constant, OnnxValue
from regraft.graph.sizes import sum_of_products
from regraft.graph.value import ABSENT, INPUT, Value, in_dtype, matched_root
from regraft.indexing.integers.algebra import Expression, Index

_MOST_SEARCHED = 64
_ANYTHING = Formal("", "", (), is_optional=True, is_homogeneous=False)

Make = Callable[..., Any]
"""Builds a standard node from its operator's name, its inputs and its attributes."""


def current_scope() -> Scope:
    root = matched_root.get()
    if not isinstance(root, OnnxValue):
        raise TypeError("build.onnx works in a rule whose pattern names an operator of op.onnx")
    return root.scope


def constant(data: Any, dtype: str | None = None) -> Constant:
    """A new constant. By default an array keeps its dtype, and numbers are int64 or float32."""
    if isinstance(data, onnx.TensorProto):
        data = numpy_helper.to_array(data)
    array = np.array(data, dtype)
    if dtype is None and not isinstance(data, np.ndarray | np.generic) and array.dtype == float:
        array = array.astype("float32")
    return Constant(array.astype(object) if array.dtype.kind in "SU" else array, current_scope())


def operands_for(
    op: str, formals: Sequence[Formal], inputs: Sequence[Any], make: Make
) -> list[Value]:
    """Converts a node's inputs to values. A number or an array gets the dtype the schema needs."""
    formals = [*formals, *[formals[-1] if formals else _ANYTHING] * (len(inputs) - len(formals))]
    peers: dict[str, Value] = {}
    for formal, item in zip(formals, inputs, strict=False):
        if isinstance(item, Value) and item.op != ABSENT:
            _require_usable(item)
            if formal.is_homogeneous and (item.dtype or formal.group not in peers):
                peers[formal.group] = item
    if op == "Pow" and formals[0].group in peers and isinstance(inputs[1], float):
        base = peers[formals[0].group]  # An exponent of float32 would lose digits.
        peers |= {formals[1].group: base} if base.dtype == "float64" else {}
    operands = []
    for formal, item in zip(formals, inputs, strict=False):
        x = (
            item
            if isinstance(item, Value)
            else _operand(item, formal, peers.get(formal.group), make)
        )
        if (dtype := x.dtype) and formal.dtypes and dtype not in formal.dtypes:
            raise Inexpressible(f"{op} does not take {dtype} in this opset")
        operands.append(x)
    return operands


def _require_usable(value: Value) -> None:
    if not value.is_onnx or value.is_tuple:
        raise TypeError(f"{value} is not a tensor of an ONNX graph")
    if value.op == INPUT and not value.name:
        raise Inexpressible("an attribute of the function cannot be made an input")


def _operand(item: Any, formal: Formal, peer: Value | None, make: Make) -> Any:
    if item is None:
        return Absent(current_scope())
    dtype = formal.dtypes[0] if len(formal.dtypes) == 1 else peer.dtype if peer else ""
    is_array = isinstance(item, np.ndarray | np.generic)
    if not is_array and any(isinstance(each, Expression | Value) for each in listed(item)):
        sizes = _sizes(item, make)
        if peer and not dtype:
            return make("CastLike", sizes, peer)
        return sizes if dtype in ("", "int64") else make("Cast", sizes, to=dtype)
    if dtype:
        return Constant(in_dtype(item, dtype), current_scope())
    if peer is not None:
        return make("CastLike", constant(np.asarray(item)), peer)
    return constant(item, "int64" if not np.size(item) and "int64" in formal.dtypes else None)


def listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _sizes(item: Any, make: Make) -> Any:
    """One size as a scalar, or several as a vector, computed from the shapes of tensors."""
    if not isinstance(item, list | tuple):
        return make("Squeeze", _size(item, make), axes=0)
    if any(isinstance(each, Value) for each in item):
        raise TypeError("give values one by one, not in a list")
    parts = [_size(each, make) for each in item]
    return make("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]


def _size(size: Index, make: Make) -> Any:
    return sum_of_products(
        size if isinstance(size, Expression) else int(size),
        atom=lambda each: _length(each, make),
        number=lambda each: constant([each]),
        add=functools.partial(make, "Add"),
        multiply=functools.partial(make, "Mul"),
    )


def _length(size: Index, make: Make) -> Any:
    """Reads a size from a shape far upstream, since the rule may remove the nearest tensor."""
    root = matched_root.get()
    reached = list(root.inputs if root else ())
    for value in reached:
        if len(reached) < _MOST_SEARCHED:
            reached += [each for each in value.inputs if each not in reached]
    for value in reversed(reached):
        if size in (shape := value.known_shape or ()):
            return make("Gather", make("Shape", value), [shape.index(size)])
    raise Inexpressible(f"no tensor before it has the size {size}")
