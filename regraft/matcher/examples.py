"""A rule given by example: a function to look for, and one to put in its place."""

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
from regraft.indexing.integers.algebra import Expression
from regraft.matcher.engine.captures import Wildcard
from regraft.matcher.operands import as_size, callee_node, having
from regraft.matcher.pattern import Pattern
from regraft.matcher.rules import Rule, rule
from regraft.matcher.search import as_module, is_onnx_model
from regraft.matcher.vocabulary import capture, is_const, is_op, is_shape, is_tuple, together
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, NESTED, TUPLE

Example: TypeAlias = relax.Function | Callable[..., Any]


def by_example(before: Example, after: Example, /, **params: Any) -> Rule:
    """A rule that replaces what `before` computes by what `after` does. It is named after `after`.

    Each is a Relax function, or a Python function on Relax expressions whose `params` are as for
    `testing.module`. A parameter matches any value of its type, and a symbolic size any size.
    Both may also be ONNX models, and then it is a rule on ONNX's operators.
    """
    if is_onnx_model(before) and is_onnx_model(after):
        from regraft.matcher.onnx_examples import by_onnx_example  # onnx is slow to import.

        return by_onnx_example(before, after)  # type: ignore[arg-type]
    old, new = _as_module(before, params), _as_module(after, params)
    names, sizes = _parameters(old["main"], new["main"])
    graph = _graph_of(old["main"])
    pattern = _pattern_of(graph.result.operands[0])
    if unused := [name for name in (*names, *sizes) if name not in pattern.names()]:
        raise ValueError(f"the example does not use {unused[0]!r}, so nothing would match it")
    _require_kernels(new)

    def replace(**captures: Any) -> Any:
        known = {symbol: to_expr(captures[name]) for name, symbol in sizes.items()}
        function = _with_sizes_bound(new["main"], known) if known else new["main"]
        result = _instantiated(function, [captures[name] for name in names], new)
        return result.operands if result.op == TUPLE else result

    replace.__name__ = _name_of(after)
    replace.__doc__ = f"{_name_of(before)} -> {_name_of(after)}"
    return rule(pattern)(replace)


def _as_module(example: Example, params: Mapping[str, Any]) -> tvm.IRModule:
    if isinstance(example, relax.Function):
        return as_module(example)
    if not callable(example) or not params:
        raise TypeError(
            "an example is a Relax function, or a Python function with the shapes of its "
            "parameters, as in by_example(before, after, x=('n', 8))"
        )
    return trace(example, params)


def _name_of(example: Example) -> str:
    if isinstance(example, relax.Function):
        return str((example.attrs or {}).get("global_symbol", "example"))
    return str(getattr(example, "__name__", "example"))


def _graph_of(function: relax.Function) -> Graph:
    graph = Graph(function.body, SizeContext(param.ty for param in function.params))
    for value in graph.values:
        if value.op in (NESTED, MATCH_CAST) or value.has_effects:
            raise ValueError(f"an example has only pure calls, and {value} is not one")
    return graph


def _parameters(
    old: relax.Function, new: relax.Function
) -> tuple[list[str], dict[str, tvm.tirx.Var]]:
    """The names of the captures: for each parameter, and for each symbolic size of `new`."""
    old_types, new_types = ([str(each.ty) for each in f.params] for f in (old, new))
    if old_types != new_types:
        raise ValueError(f"the examples take different parameters: {old_types} and {new_types}")
    names = [str(each.name) for each in old.params]
    sizes = {str(each.name): each for each in SizeContext(p.ty for p in new.params).sizes}
    if len({*names, *sizes}) < len(names) + len(sizes):
        raise ValueError("each parameter and symbolic size of an example needs a name of its own")
    return names, sizes


def _require_kernels(mod: tvm.IRModule) -> None:
    _graph_of(mod["main"])
    for name in relax.analysis.all_global_vars(mod["main"]):
        if name not in mod.get_global_vars():
            raise ValueError(f"the replacement calls {name.name_hint}, which it does not define")


def _pattern_of(result: Value) -> Pattern:
    made: dict[Value, Pattern] = {}

    def visit(value: Value) -> Pattern:
        if value not in made:
            made[value] = _leaf(value) or _call(value, visit)
        return made[value]

    roots = result.operands if result.op == TUPLE else [result]
    if any(root.op in (INPUT, CONSTANT) for root in roots):
        raise ValueError("an example to look for has to compute each of its results")
    return together(*map(visit, roots)) if len(roots) > 1 else visit(roots[0])


def _leaf(value: Value) -> Pattern | None:
    if value.op == LITERAL or _is_size(value):
        return _literal(value)
    if value.op == INPUT:
        return _typed(capture(value.name), value)
    return _typed(is_const(value.array), value) if value.op == CONSTANT else None


def _is_size(value: Value) -> bool:
    return value.op == INPUT and value.var in value.scope.sizes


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


def _instantiated(function: relax.Function, arguments: list[Value], mod: tvm.IRModule) -> Value:
    """The result of `function`, built on `arguments`."""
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
            made[value] = mod[value.expr].with_attr("global_symbol", value.expr.name_hint)
        else:
            made[value] = apply(partial(with_operands, value), *operands)
    result: Value = made[graph.result]
    return result
