"""A Relax function as the pattern or the replacement of a rule by example."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import tvm
from tvm import relax

from regraft.graph.build import apply, with_operands
from regraft.graph.graph import Graph
from regraft.graph.operators import callee_name, find_operator
from regraft.graph.sizes import SizeContext, to_expr
from regraft.graph.tracing import trace
from regraft.graph.value import (
    INPUT,
    MATCH_CAST,
    OPERANDS_READ_AS_ATTRIBUTES,
    RETURN,
    Value,
    plain,
)
from regraft.indexing.integers.algebra import Expression, Index
from regraft.matcher.engine.captures import Wildcard
from regraft.matcher.operands import as_size, callee_node, having
from regraft.matcher.pattern import Pattern
from regraft.matcher.search import as_module
from regraft.matcher.vocabulary import capture, is_const, is_op, is_shape, is_tuple
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, NESTED, TUPLE

Function: TypeAlias = relax.Function | Callable[..., Any]


class RelaxExample:
    def __init__(self, example: Function, params: Mapping[str, Any]) -> None:
        self.name, self._mod = _name_of(example), _as_module(example, params)
        self._function = function = self._mod["main"]
        self.parameters = [str(each.name) for each in function.params]
        self.types = [str(each.ty) for each in function.params]
        graph = Graph(function.body, SizeContext(each.ty for each in function.params))
        for value in graph.values:
            if value.op in (NESTED, MATCH_CAST) or value.has_effects:
                raise ValueError(f"an example has only pure calls, and {value} is not one")
        self.sizes = {str(each.name): each for each in graph.scope.sizes}
        (result,) = graph.result.operands
        self.results = result.operands if result.op == TUPLE else [result]

    def require_kernels(self) -> None:
        for name in relax.analysis.all_global_vars(self._function):
            if name not in self._mod.get_global_vars():
                raise ValueError(
                    f"the replacement calls {name.name_hint}, which it does not define"
                )

    def pattern_for(self, value: Value, visit: Callable[[Value], Pattern]) -> Pattern:
        """The pattern for one of its values. `visit` gives that for an operand."""
        if value.op == LITERAL or (value.op == INPUT and value.var in value.scope.sizes):
            return _literal(value)
        if value.op == INPUT:
            return _typed(capture(value.name), value)
        return _typed(is_const(value.array), value) if value.op == CONSTANT else _call(value, visit)

    def instantiate(self, /, *arguments: Value, **sizes: Index) -> Value | list[Value]:
        """Builds its results on `arguments`, with `sizes` in place of its own symbolic ones."""
        known = {self.sizes[name]: to_expr(size) for name, size in sizes.items()}
        function = _with_sizes_bound(self._function, known) if known else self._function
        given = dict(zip(function.params, arguments, strict=False))
        made: dict[Value, Any] = {}
        graph = Graph(function.body, SizeContext())
        for value in graph.values:
            operands = [made[each] for each in value.inputs]
            if value.op == INPUT:
                made[value] = given.get(value.var, value.var)  # A symbolic size stands for itself.
            elif value.op in (ALIAS, RETURN):
                made[value] = operands[0]
            elif isinstance(value.expr, relax.GlobalVar):
                made[value] = self._mod[value.expr].with_attr("global_symbol", value.expr.name_hint)
            else:
                made[value] = apply(partial(with_operands, value), *operands)
        result: Value = made[graph.result]
        return result.operands if result.op == TUPLE else result


def _as_module(example: Function, params: Mapping[str, Any]) -> tvm.IRModule:
    if isinstance(example, relax.Function):
        return as_module(example)
    if not callable(example) or not params:
        raise TypeError(
            "an example is a Relax function, or a Python function with the shapes of its "
            "parameters, as in by_example(before, after, x=('n', 8))"
        )
    return trace(example, params)


def _name_of(example: Function) -> str:
    if isinstance(example, relax.Function):
        return str((example.attrs or {}).get("global_symbol", "example"))
    return str(getattr(example, "__name__", "example"))


def _literal(value: Value) -> Pattern:
    if (name := callee_name(value)) is not None:
        return Pattern(callee_node(name))
    wanted = _with_sizes(plain(value.leaf, value.scope))
    if isinstance(wanted, tuple):
        return is_shape(wanted)
    return Pattern(having(Wildcard(), "value", lambda each: plain(each.leaf, each.scope), wanted))


def _typed(pattern: Pattern, value: Value) -> Pattern:
    if value.known_shape is None:
        return pattern.has_ty(value.ty)
    shaped = pattern.has_shape(_with_sizes(value.shape))
    return shaped.has_dtype(value.dtype) if value.dtype else shaped


def _call(value: Value, visit: Callable[[Value], Pattern]) -> Pattern:
    count, _ = OPERANDS_READ_AS_ATTRIBUTES.get(value.op, (None, ()))
    operands = list(map(visit, value.operands[:count]))
    if value.op == TUPLE:
        return is_tuple(operands)
    attrs = {name: _with_sizes(value.attrs[name]) for name in find_operator(value.op).significant}
    call = is_op(value.op)(*operands, **attrs)
    # What a kernel or a packed function returns is stated, and does not follow from its operands.
    is_stated = value.known_shape is not None and len(getattr(value.expr, "ty_args", ())) > 0
    return _typed(call, value) if is_stated else call


def _with_sizes(item: Any) -> Any:
    if isinstance(item, tuple):
        return tuple(map(_with_sizes, item))
    return as_size(str(item)) if isinstance(item, Expression) else item


def _with_sizes_bound(function: relax.Function, sizes: Mapping[Any, Any]) -> relax.Function:
    """Adds a parameter that defines the symbols, which a size such as `n + m` does not."""
    symbols = relax.analysis.tir_vars_in_type(relax.ShapeType(list(sizes.values())))
    params = [*function.params, relax.Var("sizes", relax.ShapeType(symbols))]
    return relax.Function(params, function.body, function.ret_ty).bind_symbolic_vars(sizes)
