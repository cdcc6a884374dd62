"""Converts a program to a Relax module or to the Python that builds one, and a function back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tvm
from tvm import relax

from regraft.graph.formulas import Formula
from regraft.graph.graph import Graph
from regraft.graph.operators import find_operator
from regraft.graph.sizes import SizeContext, to_expr
from regraft.graph.tracing import trace
from regraft.graph.value import INPUT, OPERANDS_READ_AS_ATTRIBUTES, Value, plain
from regraft.indexing.integers.algebra import Expression, Symbol, atoms, substitute
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.terms import SYMBOLS, Program, Shape, Term, constant, tuple_of
from regraft.testing.soundness.source import (
    array_source,
    function_source,
    literal_source,
    parameters_source,
)
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

TVM_ERRORS = (ValueError, TypeError, RuntimeError, IndexError)

_SCOPE = SizeContext()


def _function(op: str) -> Callable[..., relax.Expr]:
    """The function of `relax.op` that makes a call of `op`."""
    return functools.reduce(getattr, op.split("."), relax.op)  # type: ignore[no-any-return]


def _number(term: Term) -> Any:
    if not term.dtype:
        return term.value
    return tvm.tirx.const(term.value, term.dtype)


def _expr(term: Term, operands: Sequence[Any]) -> Any:
    if term.op == TUPLE:
        return relax.Tuple(operands)
    if term.op == TUPLE_ITEM:
        return relax.TupleGetItem(operands[0], term.attrs["index"])
    return _function(term.op)(*operands, **_as_passed(term))


def _as_passed(term: Term) -> dict[str, Any]:
    """The attributes as the functions of `relax.op` take them. None is always their default."""
    attrs = {name: each for name, each in term.attrs.items() if each is not None}
    if term.op == "strided_slice":
        count = np.size(attrs["axes"])
        attrs = {
            name: each if isinstance(each, tuple) else (each,) * count
            for name, each in attrs.items()
        }
    return {name: list(each) if isinstance(each, tuple) else each for name, each in attrs.items()}


@functools.lru_cache(maxsize=4096)
def _stand_in(shape: Shape, dtype: str, fields: tuple[tuple[Shape, str], ...]) -> relax.Var:
    if fields:
        return relax.Var("x", relax.TupleType([relax.TensorType(*each) for each in fields]))
    return relax.Var("x", relax.TensorType(shape, dtype))


def typed_call(op: str, operands: Sequence[Term], attrs: Mapping[str, Any]) -> Term:
    """A call with the type that TVM infers."""
    stand_ins = [
        _number(each) if each.op == LITERAL else _stand_in(each.shape, each.dtype, each.fields)
        for each in operands
    ]
    try:
        ty = _SCOPE.typed(_expr(Term(op, attrs=attrs), stand_ins)).ty
    except TVM_ERRORS as error:
        raise Invalid(str(error)) from None
    if isinstance(ty, relax.TupleType):
        return Term(op, tuple(operands), attrs, fields=tuple(map(_static, ty.fields)))
    return Term(op, tuple(operands), attrs, *_static(ty))


def _static(ty: relax.Type) -> tuple[Shape, str]:
    shape: Any = _SCOPE.shape(ty) if isinstance(ty, relax.TensorType) else None
    if shape is not None and min(shape, default=0) < 0:
        raise Invalid("a size is negative")
    return ((), "") if shape is None else (shape, str(ty.dtype))


def _places_of_symbols(program: Program) -> Iterator[tuple[str, str, int]]:
    """For each symbol, an input and its axis of that length."""
    for name, size in program.sizes.items():
        holder = next(each for each in program.inputs if size in each.shape)
        yield name, holder.name, holder.shape.index(size)


def as_module(program: Program) -> tvm.IRModule:
    if program.sizes and any(term.op == "nn.pixel_shuffle" for term in program.terms):
        raise Invalid("TVM crashes on a pixel shuffle of symbolic channels")
    errors: list[Exception] = []

    def body(*params: relax.Var) -> Any:
        try:
            return _emitted(program, dict(zip(program.inputs, params, strict=True)))
        except (*TVM_ERRORS, Invalid) as error:  # A builder that is left open writes to stderr.
            errors.append(error)
            return relax.Tuple([])

    mod = trace(body, {x.name: (program.written(x.shape), x.dtype) for x in program.inputs})
    if errors:
        raise Invalid(str(errors[0]))
    return mod


def _emitted(program: Program, made: dict[Term, Any]) -> Any:
    builder, inputs = relax.BlockBuilder.current(), {term.name: var for term, var in made.items()}
    scope = SizeContext(each.ty for each in inputs.values())
    sizes = {
        name: scope.index(inputs[holder].ty.shape[axis])
        for name, holder, axis in _places_of_symbols(program)
    }
    for term in program.terms:
        if term.op == CONSTANT:
            made[term] = relax.const(term.value, term.dtype)
        elif term.op == LITERAL and isinstance(term.value, tuple):
            shape = program.written(term.value)
            made[term] = [
                to_expr(Formula(n).evaluate(sizes)) if isinstance(n, str) else n for n in shape
            ]
        elif term.op == LITERAL:
            made[term] = _number(term)
        elif term.op != INPUT:
            expr = _expr(term, [made[each] for each in term.operands])
            made[term] = expr if term.op == TUPLE else builder.emit(expr)
            if term.dtype and sizes and made[term].ty.shape is None:
                raise Invalid("a symbolic size would have to be broadcast")
    outputs = [made[each] for each in program.outputs]
    return outputs[0] if len(outputs) == 1 else relax.Tuple(outputs)


def as_source(program: Program) -> tuple[list[str], list[str]]:
    shapes = [x.value for x in program.terms if x.op == LITERAL and isinstance(x.value, tuple)]
    used = {name for shape in shapes for n in program.written(shape) for name in str(n).split("*")}
    lines = [
        f"{name} = {holder}.ty.shape[{axis}]"
        for name, holder, axis in _places_of_symbols(program)
        if name in used
    ]
    inputs = {each: each.name for each in program.inputs}
    body = function_source(program, inputs, functools.partial(_source_of, program), lines)
    body.append(f"graph = module(before{parameters_source(program, inputs)})")
    homes = ", ".join(each for each in ("relax", "tirx") if f"{each}.const(" in "".join(body))
    imports = [f"from tvm import {homes}"] * bool(homes) + ["from tvm.relax import op as R"]
    return [*imports, "from regraft.testing import assert_sound_on, module"], body


def _source_of(program: Program, term: Term, operands: Sequence[str]) -> str:
    if term.op == CONSTANT:
        return f"relax.const({array_source(term.value)}, {literal_source(term.dtype)})"
    if term.op == LITERAL and isinstance(term.value, tuple):
        return f"[{', '.join(map(str, program.written(term.value)))}]"
    if term.op == LITERAL:
        number = literal_source(term.value)
        return f"tirx.const({number}, {literal_source(term.dtype)})" if term.dtype else number
    if term.op == TUPLE:
        return f"[{', '.join(operands)}]"
    attrs = [f"{name}={literal_source(each)}" for name, each in _as_passed(term).items()]
    return f"R.{term.op}({', '.join([*operands, *attrs])})"


def as_program(function: relax.Function) -> Program:
    """`function` at some lengths of its symbols, which stay symbolic."""
    graph = Graph(function.body, scope := SizeContext(each.ty for each in function.params))
    symbols = [each for each in atoms(*map(scope.index, scope.sizes)) if isinstance(each, Symbol)]
    lengths = dict(zip(sorted(symbols, key=str), [*SYMBOLS, *[4] * len(symbols)], strict=False))

    def static(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(static, item))
        if isinstance(item, Expression):
            item = substitute(item, lambda atom: lengths.get(cast(Symbol, atom)))
        if not isinstance(item, int | float | str | None):
            raise Invalid(f"a program cannot hold {item}")
        return item

    @functools.cache
    def term(value: Value) -> Term:
        if value.op == INPUT and value.known_shape is not None:
            return Term(INPUT, shape=static(value.shape), dtype=value.dtype, name=value.name)
        if value.op == CONSTANT and value.array is not None:
            return constant(value.array)
        if value.op in (LITERAL, INPUT):
            dtype = str(value.ty.dtype) if isinstance(value.leaf, tvm.tirx.FloatImm) else ""
            return Term(LITERAL, value=static(plain(value.leaf, scope)), dtype=dtype)
        count, _ = OPERANDS_READ_AS_ATTRIBUTES.get(value.op, (None, ()))
        operands = [term(each) for each in value.operands[:count]]
        if value.op == TUPLE:
            return tuple_of(operands)
        if value.op == TUPLE_ITEM:
            return operands[0].item(value.attrs["index"])
        with contextlib.suppress(AttributeError, ValueError):
            operator = find_operator(value.op)
            attrs = {name: static(value.attrs[name]) for name in operator.significant}
            stated = {name: x for name, x in attrs.items() if x != operator.defaults.get(name)}
            return typed_call(value.op, operands, stated)
        raise Invalid(f"a program cannot hold {value}")

    result = term(graph.result.operands[0])
    outputs = result.operands if result.op == TUPLE else (result,)
    return Program(outputs, tuple(SYMBOLS)[: len(symbols)])
