"""The form that a node has in one opset: which inputs, which attributes, and how they are spelt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from regraft.graph.conditions import Inexpressible
from regraft.graph.folding import fold
from regraft.graph.onnx.building.adapters import NodeRequest, adapt
from regraft.graph.onnx.building.operands import constant, listed
from regraft.graph.onnx.meanings import ELEMENT_TYPES
from regraft.graph.onnx.schemas import Formal, OnnxOperator, Version
from regraft.graph.onnx.types import element_type
from regraft.graph.operators import unknown_name
from regraft.graph.sizes import SizeContext
from regraft.graph.value import Value, plain
from regraft.indexing.integers.algebra import Expression

_LISTS = (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS, onnx.AttributeProto.STRINGS)
_VECTORS = (
    "axes",
    "ends",
    "pads",
    "repeats",
    "roi",
    "scales",
    "shape",
    "sizes",
    "split",
    "starts",
    "steps",
)


@dataclass(frozen=True)
class Form:
    proto: onnx.NodeProto
    """The node, with placeholders for the names of its inputs and outputs."""
    inputs: Sequence[Any]
    """The inputs that follow the tensors."""
    formals: Sequence[Formal]


def form_of(call: NodeRequest) -> Form:
    operator, version = call.operator, None if call.operator.is_open else call.version
    stated = _stated_in(version, call) if version else call.attrs
    later = {at: each for at, each in call.later.items() if each is not None}
    inputs = [later.get(at) for at in range(len(call.present), max(later, default=-1) + 1)]
    present = [*call.present, *(each is not None for each in inputs)]
    if version:
        _require_complete(operator, version, present, stated)
    count = call.count or (version.schema.min_output if version else 1)
    proto = onnx.NodeProto(
        op_type=operator.op_type,
        domain=operator.domain or None,
        input=[f"x{at}" if is_given else "" for at, is_given in enumerate(present)],
        output=[f"y{at}" for at in range(count)],
        attribute=[_attribute(name, each, version) for name, each in stated.items()],
    )
    return Form(proto, inputs, version.formals if version else ())


def _stated_in(version: Version, call: NodeRequest) -> dict[str, Any]:
    """The attributes to write. Those that `version` has as inputs go to `call.later`."""
    operator, stated = call.operator, {}
    for name in call.attrs.keys() - operator.attributes:
        raise TypeError(unknown_name(f"attribute of {operator.name}", name, operator.attributes))
    adapt(call)
    for name in operator.attributes:
        item = call.attrs.get(name, operator.defaults.get(name))
        if name in operator.parameters and name in version.positions:
            call.later[version.positions[name]] = _as_input(operator, name, call.attrs.get(name))
        elif name in version.attributes and name in call.attrs:
            stated[name] = _known(item, f"in opset {call.opset}, the {name} of {operator.name}")
        elif not _is_implied(version, name, item):
            if name not in version.attributes:
                raise Inexpressible(f"in opset {call.opset}, {operator.name} has no such {name}")
            stated[name] = item
    return stated


def _require_complete(
    operator: OnnxOperator, version: Version, present: Sequence[bool], attrs: dict[str, Any]
) -> None:
    for at, formal in enumerate(version.formals):
        if not formal.is_optional and not any(present[at : at + 1]):
            raise TypeError(f"{operator.name} needs its input {formal.name}")
    for name, attribute in version.attributes.items():
        if attribute.required and name not in attrs:
            raise TypeError(f"{operator.name} needs its attribute {name}")


def _as_input(operator: OnnxOperator, name: str, item: Any) -> Any:
    """A parameter as a scalar or a vector, as the operator wants it."""
    if isinstance(item, onnx.AttributeProto):
        raise Inexpressible(f"the {name} of {operator.name} is an attribute of the function")
    if item is None or isinstance(item, Value):
        return item
    items = item.flatten() if isinstance(item, np.ndarray | np.generic) else item
    items = (
        items
        if isinstance(items, np.ndarray)
        else list(items if isinstance(items, range) else listed(items))
    )
    is_vector = name in _VECTORS or operator.name == "TopK"
    return items if is_vector or len(items) != 1 else items[0]


def _known(item: Any, subject: str) -> Any:
    """The elements of a parameter that has to be an attribute, if it is given as a value."""
    if not isinstance(item, Value):
        return item
    if (array := fold(item)) is None:
        raise Inexpressible(f"{subject} has to be a constant")
    return array


def _is_implied(version: Version, name: str, item: Any) -> bool:
    """Whether a node that does not state the attribute `name` has `item` for it."""
    if isinstance(item, Value) and (array := fold(item)) is not None:
        item = array
    if name in ("dilations", "steps") and isinstance(item, list | tuple | np.ndarray | int):
        return bool(np.all(np.equal(item, 1)))
    return bool(plain(item, SizeContext()) == version.implied[name])


def _attribute(name: str, item: Any, version: Version | None) -> onnx.AttributeProto:
    formal: Any = version.attributes[name] if version else None
    name, kind = (formal.name, int(formal.type)) if formal else (name, None)
    if isinstance(item, onnx.AttributeProto):
        return onnx.AttributeProto(name=name, ref_attr_name=item.ref_attr_name, type=item.type)
    if isinstance(item, onnx.GraphProto):
        raise Inexpressible("a node with a graph cannot be built")
    if kind == onnx.AttributeProto.TENSOR or (kind is None and isinstance(item, np.ndarray)):
        tensor = numpy_helper.from_array(np.atleast_1d(constant(item).array))
        return helper.make_attribute(name, tensor)
    item = element_type(item) if formal and name in ELEMENT_TYPES else plain(item, SizeContext())
    if any(isinstance(each, Expression) for each in listed(item)):
        raise Inexpressible(f"the attribute {name} cannot hold a symbolic size")
    if kind in _LISTS:
        item = list(listed(item))
    elif kind is not None and isinstance(item, tuple) and len(item) == 1:
        item = item[0]
    if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        item = np.asarray(item, float).tolist()
    return helper.make_attribute(name, item, attr_type=kind)
