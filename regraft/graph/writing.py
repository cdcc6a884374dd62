"""Writes a changed graph back as Relax. Bindings that no rewrite touched are reused."""

import functools
import itertools
from collections.abc import Callable
from operator import attrgetter

from tvm import relax

from regraft.graph.graph import Graph, ValueGraph, in_order
from regraft.graph.sizes import SizeContext
from regraft.graph.value import FENCE, MATCH_CAST, Value, is_bound
from regraft.indexing.caching import sharing_results
from regraft.tvm_helpers.expressions import NESTED, identity, put_together
from regraft.tvm_helpers.modules import is_external

OUTSIDE_DATAFLOW = -1
"""The `block` of a value that must be bound outside any dataflow block."""


def write_back(graph: Graph) -> relax.SeqExpr:
    if not graph.is_changed:
        return graph.body
    ordered = schedule(graph)
    by_block = itertools.groupby(filter(is_bound, ordered), attrgetter("block"))
    runs = [list(run) for _, run in by_block]
    run_of = {value: at for at, run in enumerate(runs) for value in run}
    for at, run in enumerate(runs):
        for value in run:
            stays_local = is_in_dataflow(graph, value) and _is_read_only_in(at, value, run_of)
            if isinstance(value.var, relax.DataflowVar) and not stays_local:
                value.var = relax.Var(value.name, value.ty)
    bindings = {value: _binding(value) for value in ordered if _refresh(value)}
    blocks = [_block(graph, run[0], [bindings[value] for value in run]) for run in runs]
    return relax.SeqExpr(blocks, graph.result.inputs[0].leaf, graph.body.span)


def schedule(graph: ValueGraph) -> list[Value]:
    """The live values in their original order, as far as what they depend on allows."""
    placed = sorted(
        (each for each in graph.values if each.slot is not None), key=attrgetter("slot")
    )
    return list(in_order([*placed, graph.result], skip=lambda value: False))


def is_in_dataflow(graph: Graph, value: Value) -> bool:
    if value.block is None or value.block == OUTSIDE_DATAFLOW:
        return False
    return isinstance(graph.blocks[value.block], relax.DataflowBlock)


def _is_read_only_in(run: int, value: Value, run_of: dict[Value, int]) -> bool:
    for reader, places in value.readers.items():
        if not places or run_of.get(reader) == run:
            continue
        if reader in run_of or not reader.readers or not _is_read_only_in(run, reader, run_of):
            return False
    return True


def _refresh(value: Value) -> bool:
    """Bring a value's expression up to date with its inputs. Returns whether it needs a binding."""
    leaves = [each.leaf for each in value.inputs]
    if value.op == FENCE:
        value.var, value.expr = value.inputs[0].var, leaves[0]
    elif value.expr is not None and any(map(_differ, leaves, value.mentions)):
        is_cast = value.op == MATCH_CAST
        rebuilt = (
            leaves[0] if is_cast else put_together(value.op, value.expr, value.mentions, leaves)
        )
        value.expr, value.mentions = rebuilt, leaves
    return is_bound(value)


def _differ(new: relax.Expr, old: relax.Expr) -> bool:
    return identity(new) != identity(old)


def _binding(value: Value) -> relax.Binding:
    assert value.expr is not None, f"{value} has no Relax form"
    old = value.binding
    if old is not None and old.var.same_as(value.var) and old.value.same_as(value.expr):
        return old
    if value.op == MATCH_CAST:
        return relax.MatchCast(value.var, value.expr, value.ty)
    return relax.VarBinding(value.var, value.expr)


def _block(graph: Graph, first: Value, bindings: list[relax.Binding]) -> relax.BindingBlock:
    return (relax.DataflowBlock if is_in_dataflow(graph, first) else relax.BindingBlock)(bindings)


def edit_function(
    function: relax.Function, edit: Callable[[Graph], None], outer: SizeContext | None = None
) -> relax.Function:
    """`function` after `edit` has been applied to the graph of its body."""
    scope = (outer or SizeContext()).extended(param.ty for param in function.params)
    body = _edit_body(function.body, edit, scope)
    if body.same_as(function.body):
        return function
    return relax.Function(
        function.params, body, function.ret_ty, function.is_pure, function.attrs, function.span
    )


def edit_nested(graph: Graph, value: Value, edit: Callable[[Graph], None]) -> None:
    """Apply `edit` to each branch of an `if`, or to the body of a local function."""
    old = value.expr
    if isinstance(old, relax.If):
        branches = old.true_branch, old.false_branch
        edited = [_edit_body(branch, edit, graph.scope) for branch in branches]
        if any(map(_differ, edited, branches)):
            value.expr = _with_type(relax.If(old.cond, *edited, old.span), old.ty)
    elif isinstance(old, relax.Function) and not is_external(old):
        value.expr = edit_function(old, edit, graph.scope)
    graph.is_changed |= _differ(value.expr, old)


def everywhere(
    edit: Callable[[Graph], None], is_exposed: Callable[[Value], bool] = lambda nested: False
) -> Callable[[Graph], None]:
    """`edit`, applied also to the branches and local functions inside a graph.

    `is_exposed` says of each whether a later call may write into its result.
    """

    def edit_all(graph: Graph, exposed: bool = False) -> None:
        graph.result.has_effects = exposed
        edit(graph)
        for value in graph.values:
            if value.op == NESTED:
                inner = functools.partial(edit_all, exposed=graph.has_effects and is_exposed(value))
                edit_nested(graph, value, inner)

    return edit_all


def _edit_body(
    body: relax.SeqExpr, edit: Callable[[Graph], None], scope: SizeContext
) -> relax.SeqExpr:
    graph = Graph(body, scope)
    with sharing_results():
        edit(graph)
    return _with_type(write_back(graph), body.ty)


def _with_type(expr: relax.Expr, ty: relax.Type) -> relax.Expr:
    if expr.ty.is_missing():
        relax.expr._update_type(expr, ty)
    return expr
