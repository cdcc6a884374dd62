"""Builds ONNX nodes: `build.onnx.Relu(x)`."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from regraft.graph.conditions import outside_user_code, unwrapped
from regraft.graph.onnx.building.adapters import NodeRequest
from regraft.graph.onnx.building.forms import Form, form_of
from regraft.graph.onnx.building.operands import constant, current_scope, operands_for
from regraft.graph.onnx.inference import INVALID
from regraft.graph.onnx.nodes import Node, inferred
from regraft.graph.onnx.schemas import OnnxOperator, find_onnx_operator
from regraft.graph.onnx.types import Scope
from regraft.graph.onnx.value import Constant, Output
from regraft.graph.value import ABSENT, Value

_PLAIN = (int, str, bool, type(None))
_MOST_REMEMBERED = 16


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
            current_scope().opsets.setdefault(operator.domain, self._version)
        return functools.partial(_constant_node if operator.name == "Constant" else node, operator)


def _constant_node(operator: OnnxOperator, **attrs: Any) -> Constant:
    ((name, data),) = attrs.items()
    return constant(data, "float32" if "float" in name else None)


def _standard(name: str, *inputs: Any, **attrs: Any) -> Any:
    return node(find_onnx_operator(name), *inputs, **attrs)


@outside_user_code
def node(operator: OnnxOperator, /, *given: Any, outputs: int | None = None, **attrs: Any) -> Any:
    """The output of a new node, or a tuple of them if it has several."""
    scope = current_scope()
    tensors = [None if isinstance(x, Value) and x.op == ABSENT else unwrapped(x) for x in given]
    if count := operator.tensor_count:
        if len(tensors) > (most := count + len(operator.parameters)):
            raise TypeError(f"{operator.name} takes at most {most} inputs")
        pairs = zip(operator.parameters, tensors[count:], strict=False)
        attrs |= {name: each for name, each in pairs if each is not None}
        del tensors[count:]
    while tensors and tensors[-1] is None:
        tensors.pop()
    attrs = {name: unwrapped(each) for name, each in attrs.items() if each is not None}
    form = _form(operator, scope, tensors, attrs, outputs)
    operands = operands_for(operator.name, form.formals, [*tensors, *form.inputs], _standard)
    try:
        types = inferred(form.proto, operands, scope)
    except INVALID as error:
        raise ValueError(f"this {operator.name} is not valid: {error}") from None
    made = Node(form.proto, operands, scope, types, uses_others=len(types) > 1)
    return tuple(Output(made, at) for at in range(len(types))) if made.is_tuple else made


def _form(
    operator: OnnxOperator,
    scope: Scope,
    tensors: Sequence[Any],
    attrs: dict[str, Any],
    outputs: int | None,
) -> Form:
    """The form of a new node in the scope's opset. It is cached, since rules repeat themselves."""
    shape = tensors[0].known_shape if tensors and isinstance(tensors[0], Value) else None
    present = tuple([each is not None for each in tensors])
    call = NodeRequest(operator, scope.opset_for(operator), present, shape, attrs, outputs)
    try:
        key = operator.name, present, shape, outputs, *attrs, *map(_key, attrs.values())
    except TypeError:
        return form_of(call)
    if key not in scope.memo:
        scope.memo[key] = form_of(call)
    return scope.memo[key]  # type: ignore[no-any-return]


def _key(item: Any) -> Hashable:
    """A cache key that tells 1 from 1.0, and 0.0 from -0.0. Raises TypeError if there is none."""
    if type(item) in _PLAIN:
        return item  # type: ignore[no-any-return]
    if isinstance(item, list | tuple):
        return tuple(map(_key, item))
    if isinstance(item, float | np.generic | np.ndarray):
        array = np.asarray(item)
        if array.size <= _MOST_REMEMBERED and array.dtype != object:
            return isinstance(item, float), array.dtype, array.shape, array.tobytes()
    raise TypeError
