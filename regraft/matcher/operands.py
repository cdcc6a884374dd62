"""Converts what a user writes as an operand or a size to the node that matches it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.dpl import DFPattern

from regraft.graph.attributes import Meaning
from regraft.graph.formulas import Formula
from regraft.graph.operators import (
    DESCRIBED,
    SHAPE_OPERANDS,
    TAKE_A_TUPLE,
    TAKE_OPERANDS,
    callee_name,
    find_operator,
)
from regraft.graph.value import Value
from regraft.matcher.engine.attributes import AttributePattern, Reading, is_pattern, pattern_for
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.captures import Capture, Wildcard
from regraft.matcher.engine.constants import Constant
from regraft.matcher.engine.node import Constrained, Handle, Node
from regraft.matcher.engine.omissions import Omissible
from regraft.matcher.engine.sequences import Rest
from regraft.matcher.engine.sizes import Size
from regraft.tvm_helpers.expressions import TUPLE


def node_of(item: object) -> Node:
    """The node of a pattern. Raises TypeError for anything else."""
    if isinstance(item, Handle):
        return item.node
    hint = "; import is_op and wildcard from regraft.matcher" if isinstance(item, DFPattern) else ""
    raise TypeError(f"expected a pattern, not {type(item).__name__}{hint}")


def as_node(spec: Any) -> Node:
    """The node for an operand. A list matches a tuple, and a number or an array a constant."""
    if isinstance(spec, Handle | DFPattern):
        node = node_of(spec)
        if isinstance(node, Capture) and node.inner is not None and not node.children():
            raise TypeError(
                f"{spec} captures an attribute; for an operand, use .named({node.name!r})"
            )
        return node
    if isinstance(spec, AttributePattern):
        raise TypeError(f"{spec} matches attributes, not operands; for a choice, write a | b")
    if isinstance(spec, list | tuple):
        return Call(find_operator(TUPLE), tuple(map(_as_operand, spec)))
    if isinstance(spec, Number | np.ndarray | np.generic):
        return Constant(np.asarray(spec))
    raise TypeError(f"an operand must be a pattern, a list, a number or `...`, not {spec!r}")


def _as_operand(spec: Any) -> Node | Rest:
    if isinstance(spec, Rest):
        return Rest(spec.name, None if spec.each is None else as_node(spec.each))
    return Rest() if spec is Ellipsis else as_node(spec)


def called(node: Node, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Node:
    """`node`, which is one operator or a choice of them, with these operands and attributes."""
    if not isinstance(node, Call):
        changed = node.map_calls(lambda inner: called(inner, operands, attrs))
        if changed is None:
            raise TypeError(f"{node} is not an operator, so it takes no operands")
        return changed
    if node.operands is not None:
        raise TypeError(
            f"the pattern {node} already has its operands; drop the second call, "
            "and match the pattern as it is"
        )
    if node.operator.is_onnx:
        return _called_in_onnx(node, operands, attrs)
    name, later = node.operator.name, node.operator.parameters
    count = node.operator.tensor_count or 0
    if 0 < len(operands) - count <= len(later) and not any(map(_has_pattern, operands[count:])):
        attrs = dict(zip(later, operands[count:], strict=False), **attrs)
        operands = operands[:count]
    nodes = [_operand_of(name, at, each) for at, each in enumerate(operands)]
    if name in DESCRIBED and nodes and not any(isinstance(each, Rest) for each in nodes):
        nodes.append(Rest())  # How many index tensors follow depends on how it was exported.
    return replace(node, operands=tuple(nodes) or None).with_attrs(attrs)


def _called_in_onnx(node: Call, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Node:
    """`called` for ONNX. None is an absent input, and a plain parameter becomes an attribute."""
    nodes: list[Node | Rest] = []
    names = dict(enumerate(node.operator.parameters, node.operator.tensor_count or 0))
    for at, spec in enumerate(operands):
        if spec is None:
            nodes.append(Omissible())
        elif at in names and spec is not Ellipsis and not isinstance(spec, Handle | Rest):
            nodes.append(Omissible(Wildcard()))
            attrs = {names[at]: spec, **attrs}
        elif isinstance(spec, list | tuple) and _has_pattern(spec):
            raise TypeError(f"give the inputs of {node.operator.name} one by one, not in a list")
        else:
            nodes.append(_as_operand(np.array(spec) if isinstance(spec, list | tuple) else spec))
    return replace(node, operands=tuple(nodes) or None).with_attrs(attrs)


def _has_pattern(spec: Any) -> bool:
    return any(map(_has_pattern, spec)) if isinstance(spec, list | tuple) else is_pattern(spec)


def _operand_of(operator: str, at: int, spec: Any) -> Node | Rest:
    if at == SHAPE_OPERANDS.get(operator) and isinstance(spec, list | tuple):
        return shape_node([spec])
    if at == 0 and operator in (*TAKE_A_TUPLE, *TAKE_OPERANDS) and isinstance(spec, str):
        return callee_node(spec)
    return _as_operand(spec)


def having(node: Node, subject: str, read: Callable[[Value], Any], spec: Any) -> Node:
    """`node`, at a value whose property `subject` matches `spec`. `read` gives None if unknown."""

    def reading(value: Value) -> Reading | None:
        found = read(value)
        return None if found is None else Reading(found, Meaning())

    return Constrained(node, subject, reading, pattern_for(subject, spec))


def callee_node(name: Any) -> Node:
    return having(Wildcard(), "name", callee_name, name)


def shape_node(sizes: Sequence[Any]) -> Node:
    def read(value: Value) -> Any:
        return value.scope.shape(value.ty) if isinstance(value.ty, relax.ShapeType) else None

    return having(Wildcard(), "shape", read, as_sizes(sizes))


def as_sizes(shape: Sequence[Any]) -> list[Any]:
    """Sizes that were given one by one or as one array, with a pattern for each string."""
    if len(shape) == 1 and isinstance(shape[0], Sequence | np.ndarray | relax.ShapeExpr):
        shape = shape if isinstance(shape[0], str) else list(shape[0])
    return [as_size(size) if isinstance(size, str) else size for size in shape]


def as_size(text: str) -> AttributePattern:
    return Capture(text) if text.isidentifier() else Size(Formula(text))
