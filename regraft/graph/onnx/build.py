"""Builds ONNX nodes, each in the form that the model's opset needs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from regraft.graph.conditions import Inexpressible, outside_user_code, unwrapped
from regraft.graph.onnx import forms
from regraft.graph.onnx.inference import INVALID
from regraft.graph.onnx.meanings import ELEMENT_TYPES, element_type
from regraft.graph.onnx.nodes import Node, absent, inferred, output_of
from regraft.graph.onnx.schemas import OnnxOperator, Version, find_onnx_operator
from regraft.graph.onnx.value import Constant, OnnxValue, Scope
from regraft.graph.operators import unknown_name
from regraft.graph.value import ABSENT, INPUT, Value, in_dtype, matched_root, plain
from regraft.indexing.integers.algebra import Expression, Index, terms

_MOST_SEARCHED = 256
_LISTS = (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS, onnx.AttributeProto.STRINGS)
_SCALAR_PARAMETERS = (
    "axis",
    "constant_value",
    "dft_length",
    "max",
    "min",
    "ratio",
    "training_mode",
)


class OnnxBuilder:
    """`build.onnx.Relu(x)`, or in another domain `build.onnx("com.microsoft").Gelu(x)`."""

    def __init__(self, domain: str = "", version: int | None = None) -> None:
        self._domain, self._version = domain, version

    def __call__(self, domain: str, version: int | None = None) -> "OnnxBuilder":
        """`version` is the one to import, if the model does not import `domain` yet."""
        return OnnxBuilder(domain, version)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            operator = find_onnx_operator(name, self._domain)
        except ValueError as error:
            raise AttributeError(str(error)) from None
        if self._version is not None:
            _scope().opsets.setdefault(operator.domain, self._version)
        return functools.partial(_constant_node if operator.name == "Constant" else node, operator)


_standard = OnnxBuilder()


def _scope() -> Scope:
    root = matched_root.get()
    if not isinstance(root, OnnxValue):
        raise TypeError("build.onnx works in a rule whose pattern names an operator of op.onnx")
    return root.scope


def constant(data: Any, dtype: str | None = None) -> Constant:
    """Without a `dtype`, an array keeps its own, and Python's numbers are int64 or float32."""
    if isinstance(data, onnx.TensorProto):
        data = numpy_helper.to_array(data)
    array = np.array(data, dtype)
    is_python = dtype is None and not isinstance(data, np.ndarray | np.generic)
    return Constant(
        array.astype("float32") if is_python and array.dtype == float else array, _scope()
    )


def _constant_node(operator: OnnxOperator, **attrs: Any) -> Constant:
    ((name, data),) = attrs.items()
    return constant(data, "float32" if "float" in name else None)


@outside_user_code()
def node(operator: OnnxOperator, /, *given: Any, outputs: int | None = None, **attrs: Any) -> Any:
    """The output of a new node, or a tuple of them if it has several."""
    scope, inputs, count = _scope(), unwrapped(list(given)), outputs
    attrs = {name: unwrapped(each) for name, each in attrs.items()}
    opset = scope.opset_for(operator)
    version = operator.version(opset)
    if not operator.is_open:
        if version is None or (version.schema.deprecated and operator.name != "GroupNormalization"):
            raise Inexpressible(f"opset {opset} has no {operator.name}")
        inputs, attrs, count = _in_form_of(operator, version, opset, inputs, attrs, count)
    while inputs and _is_absent(inputs[-1]):
        inputs.pop()
    operands = _operands(operator, version, inputs)
    proto = onnx.NodeProto(
        op_type=operator.op_type,
        input=["" if x.op == ABSENT else f"x{at}" for at, x in enumerate(operands)],
        output=[f"y{at}" for at in range(count or 1)],
        attribute=[_attribute(name, x, version) for name, x in attrs.items() if x is not None],
    )
    if operator.domain:
        proto.domain = operator.domain
    try:
        types = inferred(proto, operands, scope)
    except INVALID as error:
        raise ValueError(f"this {operator.name} is not valid: {error}") from None
    made = Node(proto, operands, scope, types, uses_others=len(types) > 1)
    made.name, made.is_new = "", True
    return tuple(output_of(made, at) for at in range(len(types))) if made.is_tuple else made


def _in_form_of(
    operator: OnnxOperator,
    version: Version,
    opset: int,
    inputs: list[Any],
    attrs: dict[str, Any],
    count: int | None,
) -> tuple[list[Any], dict[str, Any], int]:
    """The inputs, the attributes and the number of outputs that `version` has for this call."""
    for name in attrs.keys() - operator.attributes:
        raise TypeError(unknown_name(f"attribute of {operator.name}", name, operator.attributes))
    given = {name: each for name, each in attrs.items() if each is not None}
    if operator.parameters:
        if len(inputs) > 1 + len(operator.parameters):
            raise TypeError(f"{operator.name} takes at most {1 + len(operator.parameters)} inputs")
        pairs = zip(operator.parameters, inputs[1:], strict=False)
        given |= {name: each for name, each in pairs if not _is_absent(each)}
        inputs = inputs[:1]
    call = forms.Call(operator, version, opset, inputs, given, count)
    forms.adapt(call)
    stated = {}
    for name in operator.attributes:
        item = call.attrs.get(name, operator.defaults.get(name))
        if name in operator.parameters and (at := version.positions.get(name)) is not None:
            inputs += [None] * (at + 1 - len(inputs))
            inputs[at] = _parameter(operator, name, call.attrs.get(name))
        elif name in version.attributes and name in call.attrs:
            stated[name] = forms.known(item, f"in opset {opset}, the {name} of {operator.name}")
        elif not forms.is_implied(call, name, item):
            if name not in version.attributes:
                raise Inexpressible(f"in opset {opset}, {operator.name} has no such {name}")
            stated[name] = item
    _require_complete(operator, version, inputs, stated)
    return inputs, stated, call.count or version.schema.min_output


def _require_complete(
    operator: OnnxOperator, version: Version, inputs: Sequence[Any], attrs: Mapping[str, Any]
) -> None:
    for at, formal in enumerate(version.formals):
        if not formal.is_optional and (at >= len(inputs) or _is_absent(inputs[at])):
            raise TypeError(f"{operator.name} needs its input {formal.name}")
    for name, attribute in version.attributes.items():
        if attribute.required and attrs.get(name) is None:
            raise TypeError(f"{operator.name} needs its attribute {name}")


def _parameter(operator: OnnxOperator, name: str, item: Any) -> Any:
    """A parameter as an input: a scalar or a vector, as the operator wants it."""
    if isinstance(item, onnx.AttributeProto):
        raise Inexpressible(f"the {name} of {operator.name} is an attribute of the function")
    if item is None or isinstance(item, Value):
        return item
    is_scalar = name in _SCALAR_PARAMETERS or operator.name == "Trilu"
    items = np.ravel(item) if isinstance(item, np.ndarray | np.generic) else item
    items = items if isinstance(items, list | tuple | range | np.ndarray) else [items]
    return items[0] if is_scalar and len(items) == 1 else items


def _is_absent(item: Any) -> bool:
    return item is None or (isinstance(item, Value) and item.op == ABSENT)


def _operands(
    operator: OnnxOperator, version: Version | None, inputs: Sequence[Any]
) -> list[Value]:
    """The inputs as values. A number or an array takes the dtype that the schema ties it to."""
    known = version.formals if version else []
    formals = [known[min(at, len(known) - 1)] if known else None for at in range(len(inputs))]
    peers: dict[str, Value] = {}
    for formal, item in zip(formals, inputs, strict=True):
        if isinstance(item, Value) and item.op != ABSENT:
            _require_usable(item)
            if formal and formal.is_homogeneous and (item.dtype or formal.group not in peers):
                peers[formal.group] = item
    operands = [
        _operand(item, formal.dtypes if formal else (), peers.get(formal.group) if formal else None)
        for formal, item in zip(formals, inputs, strict=True)
    ]
    for formal, x in zip(formals, operands, strict=True):
        if formal and x.dtype and formal.dtypes and x.dtype not in formal.dtypes:
            opset = _scope().opset_for(operator)
            raise Inexpressible(f"in opset {opset}, {operator.name} does not take {x.dtype}")
    return operands


def _require_usable(value: Value) -> None:
    if not value.is_onnx or value.is_tuple:
        raise TypeError(f"{value} is not a tensor of an ONNX graph")
    if value.op == INPUT and not value.name:
        raise Inexpressible("an attribute of the function cannot be made an input")


def _operand(item: Any, allowed: Sequence[str], peer: Value | None) -> Value:
    if isinstance(item, Value):
        return item
    if item is None:
        return absent(_scope())
    dtype = allowed[0] if len(allowed) == 1 else peer.dtype if peer else ""
    if any(isinstance(each, Expression | Value) for each in _listed(item)):
        sizes = _sizes(item)
        return sizes if dtype in ("", "int64") else _standard.Cast(sizes, to=dtype)  # type: ignore
    if dtype:
        return constant(item if dtype == "object" else in_dtype(item, dtype), dtype)
    if peer is None or isinstance(item, np.ndarray | np.generic):
        return constant(item, "int64" if np.size(item) == 0 and "int64" in allowed else None)
    return _standard.CastLike(constant(np.asarray(item)), peer)  # type: ignore[no-any-return]


def _listed(item: Any) -> Sequence[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _sizes(item: Any) -> Any:
    """One size as a scalar, or several as a vector, computed from the shapes of tensors."""
    if not isinstance(item, list | tuple):
        return _standard.Squeeze(_size(item), axes=0)
    if any(isinstance(each, Value) for each in item):
        raise TypeError("give values one by one, not in a list")
    parts = list(map(_size, item))
    return _standard.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]


def _size(size: Index) -> Any:
    addends = []
    for monomial, number in terms(size if isinstance(size, Expression) else int(size)) or [((), 0)]:
        factors = list(map(_length, monomial))
        factors += [constant([number])] if number != 1 or not monomial else []
        addends.append(functools.reduce(_standard.Mul, factors))
    return functools.reduce(_standard.Add, addends)


def _length(size: Index) -> Any:
    """A symbolic size, read from the nearest tensor before the root that has it."""
    root = matched_root.get()
    reached = list(root.inputs if root else ())
    for value in reached:
        if size in (shape := value.known_shape or ()):
            return _standard.Gather(_standard.Shape(value), [shape.index(size)])
        if len(reached) < _MOST_SEARCHED:
            reached += [each for each in value.inputs if each not in reached]
    raise Inexpressible(f"no tensor before it has the size {size}")


def _attribute(name: str, item: Any, version: Version | None) -> onnx.AttributeProto:
    formal = version.attributes[name] if version else None
    name, kind = (formal.name, int(formal.type)) if formal else (name, None)  # type: ignore
    if isinstance(item, onnx.AttributeProto):
        return onnx.AttributeProto(name=name, ref_attr_name=item.ref_attr_name, type=item.type)
    if isinstance(item, onnx.GraphProto):
        raise Inexpressible("a node with a graph cannot be built")
    if kind == onnx.AttributeProto.TENSOR or (kind is None and isinstance(item, np.ndarray)):
        array = constant(item).array
        return helper.make_attribute(name, numpy_helper.from_array(np.atleast_1d(array)))
    item = element_type(item) if formal and name in ELEMENT_TYPES else plain(item, _scope())
    if any(isinstance(each, Expression) for each in _listed(item)):
        raise Inexpressible(f"the attribute {name} cannot hold a symbolic size")
    if kind in _LISTS:
        item = list(_listed(item))
    elif kind is not None and isinstance(item, tuple) and len(item) == 1:
        item = item[0]
    if kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
        item = np.asarray(item, float).tolist()
    return helper.make_attribute(name, item, attr_type=kind)
