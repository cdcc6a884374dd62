"""Converts a program to an ONNX model or to the Python that builds one, and a model back."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from regraft.graph.onnx.building import build, tracing
from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.schemas import operator_of
from regraft.graph.onnx.types import Scope, element_type
from regraft.graph.onnx.value import Constant, NodeValue, OnnxValue
from regraft.graph.value import ABSENT, INPUT, Value, matched_root
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.terms import SYMBOLS, Program, Shape, Term, constant
from regraft.testing.soundness.onnx.running import OnnxModel
from regraft.testing.soundness.operator_set import ERRORS, Unrunnable
from regraft.testing.soundness.source import function_source, literal_source, parameters_source
from regraft.tvm_helpers.expressions import CONSTANT, TUPLE_ITEM


def _node(term: Term, operands: Sequence[Any]) -> Any:
    domain, _, op_type = term.op.rpartition(".")
    try:
        return build.node(operator_of(op_type, domain), *operands, **term.attrs)
    except (ValueError, TypeError, IndexError) as error:
        raise Invalid(str(error)) from None


def _without_defaults(op: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
    domain, _, op_type = op.rpartition(".")
    defaults = operator_of(op_type, domain).defaults
    is_usual = {name: np.array_equal(x, defaults.get(name)) for name, x in attrs.items()}  # type: ignore[arg-type]
    return {name: x for name, x in attrs.items() if x is not None and not is_usual[name]}


def typed_call(op: str, operands: Sequence[Term], attrs: Mapping[str, Any], opset: int) -> Term:
    """A node with the type that onnx infers, or else that of its result in a trial run."""
    term, scope = (
        Term(op, tuple(operands), _without_defaults(op, attrs)),
        Scope([helper.make_opsetid("", opset)]),
    )
    token = matched_root.set(OnnxValue(INPUT, [], scope, name="root"))
    try:
        made = _node(term, [_stand_in(each, scope) for each in operands])
    finally:
        matched_root.reset(token)
    results = made if isinstance(made, tuple) else (made,)
    types: Any = [(each.known_shape, each.dtype) for each in results]
    if any(each.type.proto.WhichOneof("value") not in (None, "tensor_type") for each in results):
        raise Invalid(f"{op} gives no tensor")
    if not all(shape is not None and all(isinstance(n, int) for n in shape) for shape, _ in types):
        types = _types_by_running(term, len(results) if isinstance(made, tuple) else 0, opset)
    if isinstance(made, tuple):
        return replace(term, fields=tuple(types))
    return replace(term, shape=types[0][0], dtype=types[0][1])


def _stand_in(term: Term, scope: Scope) -> Value | None:
    if term.op == ABSENT:
        return None
    if term.op == CONSTANT:
        return Constant(term.value, scope)
    if not term.dtype:
        raise Invalid("an input is no tensor")
    ty = helper.make_tensor_type_proto(element_type(term.dtype), term.shape)
    return OnnxValue(INPUT, [], scope, scope.type(ty), "x")


def _types_by_running(term: Term, count: int, opset: int) -> list[tuple[Shape, str]]:
    term = replace(term, fields=(((), ""),) * count)
    program = Program(tuple(map(term.item, range(count))) or (term,), version=opset)
    inputs = {x.name: np.full(x.shape, "float" in x.dtype, x.dtype) for x in program.inputs}
    try:
        return [(x.shape, str(x.dtype)) for x in OnnxModel(as_model(program)).run(inputs).outputs]
    except (*ERRORS, Unrunnable) as error:
        raise Invalid(str(error)) from None


def _leaves(program: Program) -> dict[Term, str]:
    leaves = [each for each in program.terms if each.op in (INPUT, CONSTANT)]
    return {each: each.name or f"p{at}" for at, each in enumerate(leaves)}


def as_model(program: Program) -> onnx.ModelProto:
    leaves = _leaves(program)

    def body(*params: Value) -> list[Value]:
        made: dict[Term, Any] = dict(zip(leaves, params, strict=True))
        for term in (each for each in program.terms if each not in leaves):
            operands = [made[each] for each in term.operands]
            if term.op == TUPLE_ITEM:
                made[term] = operands[0][term.attrs["index"]]
            else:
                made[term] = None if term.op == ABSENT else _node(term, operands)
        return [made[each] for each in _outputs(program)]

    specs = {
        name: term.value if term.op == CONSTANT else (program.written(term.shape), term.dtype)
        for term, name in leaves.items()
    }
    return tracing.trace(body, specs, program.version)


def _outputs(program: Program) -> Sequence[Term]:
    if any(each.fields for each in program.outputs):
        raise Invalid("a model returns no tuples")
    return program.outputs


def as_source(program: Program) -> tuple[list[str], list[str]]:
    leaves = _leaves(program)
    imports = [
        "from regraft.matcher import build",
        "from regraft.testing import assert_sound_on, onnx_model",
    ]
    call = f"onnx_model(before, opset={program.version}{parameters_source(program, leaves)})"
    return imports, [*function_source(program, leaves, _source_of), f"graph = {call}"]


def _source_of(term: Term, operands: list[str]) -> str:
    if term.op == ABSENT:
        return "None"
    while operands[-1:] == ["None"]:
        operands.pop()
    domain, _, op_type = term.op.rpartition(".")
    attrs = [f"{name}={literal_source(each)}" for name, each in term.attrs.items()]
    home = f"({literal_source(domain)})" if domain else ""
    return f"build.onnx{home}.{op_type}({', '.join([*operands, *attrs])})"


def as_program(model: onnx.ModelProto) -> Program:
    """`model` at some lengths of its symbols, which stay symbolic."""
    (_, graph), *functions = graphs_of_model(model)
    if functions or graph.inner:
        raise Invalid("it has branches, loops or functions")
    opset, lengths, names = graph.scope.opsets.get("", 21), dict[Any, int](), list[str]()

    def length(size: Any) -> int:
        spare = [*SYMBOLS, 4][min(len(lengths), len(SYMBOLS))]
        return size if isinstance(size, int) else lengths.setdefault(size, spare)

    @functools.cache
    def term(value: Value) -> Term:
        if isinstance(value, NodeValue):
            return _read_node(value, term, opset)
        if value.op == TUPLE_ITEM:
            return term(value.operands[0]).item(value.attrs["index"])
        if value.op == ABSENT:
            return Term(ABSENT)
        names.append(value.name if value.name.isidentifier() else f"leaf{len(names)}")
        if value.array is not None:
            return constant(value.array, names[-1])
        if value.known_shape is None:
            raise Invalid(f"`{value.name}` has no shape")
        return Term(INPUT, shape=tuple(map(length, value.shape)), dtype=value.dtype, name=names[-1])

    outputs = tuple(map(term, graph.result.operands))
    return Program(outputs, tuple(SYMBOLS)[: len(lengths)], opset)


def _read_node(node: NodeValue, term: Any, opset: int) -> Term:
    """Parameters that are constants become attributes, so that they are varied as those are."""
    attrs, operands = dict(node.attrs), node.operands
    if any(isinstance(each, Value) for each in attrs.values()):
        attrs = {name: x for name, x in attrs.items() if name not in node.operator.parameters}
    else:
        operands = operands[: node.operator.tensor_count]
    attrs = {
        name: np.atleast_1d(x) if isinstance(x, np.generic) else x for name, x in attrs.items()
    }
    attrs |= {"outputs": len(node.proto.output)} if node.is_tuple else {}
    return typed_call(node.op, list(map(term, operands)), attrs, opset)
