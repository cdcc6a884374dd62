"""Copying some values of a graph into a function of their own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tvm import relax

from regraft.graph.build import with_operands
from regraft.graph.graph import in_order
from regraft.graph.sizes import dimensions
from regraft.graph.value import Value
from regraft.tvm_helpers.choices import with_selects
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE


def outline(
    members: Collection[Value],
    results: Sequence[Value],
    attrs: Mapping[str, Any],
    binds_constants: bool,
) -> tuple[relax.Function, list[Value | relax.ShapeExpr]]:
    """A function that computes `results` by way of `members`, and the arguments to call it with.

    Its parameters come in the order of their first use, and then any sizes that they leave open.
    """
    params: dict[Value, relax.Var] = {}
    leaves: dict[Value, relax.Expr] = {}
    builder = relax.BlockBuilder()

    def leaf(value: Value) -> relax.Expr:
        if value in leaves:
            return leaves[value]
        if value.op == TUPLE and (value.var is None or value in members):
            return relax.Tuple([leaf(field) for field in value.operands])
        if value.op == LITERAL or (value.op == CONSTANT and binds_constants):
            return value.expr
        return params.setdefault(value, relax.Var(value.name, _self_contained(value.ty)))

    builder._begin_dataflow_block()
    for value in in_order(results, skip=lambda each: not _is_inside(each, members)):
        if value.op not in (ALIAS, TUPLE):
            # The old type may name variables that stay outside.
            expr = with_operands(value, *map(leaf, value.operands))
            emit = builder.emit_output if value in results else builder.emit
            leaves[value] = emit(expr, value.name)
    outputs = [leaf(result) for result in results]
    body = relax.SeqExpr(
        [builder._end_block()], relax.Tuple(outputs) if outputs[1:] else outputs[0]
    )
    return _closed(params, builder.normalize(body), attrs)


def _is_inside(value: Value, members: Collection[Value]) -> bool:
    return value.resolved in members or (value.op == TUPLE and value.var is None)


def _self_contained(ty: relax.Type) -> relax.Type:
    """`ty`, without a variable that stands for its whole shape, and fit to be copied."""
    if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.Var):
        sizes = dimensions(ty)
        ty = relax.TensorType(sizes, ty.dtype, ty.vdevice, ty.ndim if sizes is None else -1)
    return with_selects(ty)


def _closed(
    params: Mapping[Value, relax.Var], body: relax.SeqExpr, attrs: Mapping[str, Any]
) -> tuple[relax.Function, list[Value | relax.ShapeExpr]]:
    variables = list(params.values())
    arguments: list[Value | relax.ShapeExpr] = list(params)
    function = relax.Function(variables, body, body.ty)
    if open_sizes := list(relax.analysis.free_symbolic_vars(function)):
        arguments.append(relax.ShapeExpr(open_sizes))
        variables.append(relax.Var("tir_vars", relax.ShapeType(open_sizes)))
        function = relax.Function(variables, body, body.ty)
    return relax.utils.copy_with_new_vars(function).with_attrs(dict(attrs)), arguments
