"""Taking one Relax expression apart into an operator and operands, and putting it together."""

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import relax

from regraft.graph.value import ALIAS, CALL, CONSTANT, LITERAL, NESTED, TUPLE, TUPLE_ITEM

# TVM calls these pure, but moving a read across one changes what is read.
IN_PLACE_CALLS = ("call_tir_inplace", "call_inplace_packed")


def take_apart(expr: relax.Expr) -> tuple[str, Sequence[relax.Expr]]:
    if isinstance(expr, relax.Call) and isinstance(expr.op, tvm.ir.Op):
        name = str(expr.op.name)
        if name.startswith("relax.") or not tvm.ir.is_prim_expr(expr):
            return name.removeprefix("relax."), expr.args
    elif isinstance(expr, relax.Call):
        return CALL, [expr.op, *expr.args]
    if isinstance(expr, relax.Var):
        return ALIAS, [expr]
    if isinstance(expr, relax.Tuple):
        return TUPLE, expr.fields
    if isinstance(expr, relax.TupleGetItem):
        return TUPLE_ITEM, [expr.tuple_value]
    if isinstance(expr, relax.If | relax.Function | relax.SeqExpr):
        return NESTED, relax.analysis.free_vars(expr)
    is_tensor = isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)
    return CONSTANT if is_tensor else LITERAL, []


def put_together(
    op: str, like: relax.Expr, old: Sequence[relax.Expr], new: Sequence[relax.Expr]
) -> relax.Expr:
    """`like`, with its `old` operands replaced by `new` ones."""
    if op == ALIAS:
        return new[0]
    if op == TUPLE:
        return relax.Tuple(new, like.span)
    if op == TUPLE_ITEM:
        return relax.TupleGetItem(new[0], like.index, like.span)
    if op == NESTED:
        renamed = dict(zip(old, new, strict=True))
        return tvm_ffi.structural_map(like, (relax.Var, lambda var: renamed.get(var, var)))
    callee, args = (new[0], new[1:]) if op == CALL else (like.op, new)
    return relax.Call(callee, args, like.attrs, like.ty_args, like.span, like.ty)


def has_effects(op: str, expr: relax.Expr) -> bool:
    """Whether evaluating `expr` may change a tensor or anything else.

    A called function counts even if it is marked pure, since it may hold an in-place call.
    """
    if op == NESTED:
        calls: list[relax.Expr] = []
        relax.analysis.post_order_visit(expr, calls.append)
        inner = (each for each in calls if isinstance(each, relax.Call))
        return any(has_effects(take_apart(call)[0], call) for call in inner)
    if op == LITERAL or not isinstance(expr, relax.Call):
        return False
    if op not in _is_pure:
        _is_pure[op] = bool(expr.op.get_attr("FPurity"))
    return not _is_pure[op]


_is_pure: dict[str, bool] = dict.fromkeys([CALL, *IN_PLACE_CALLS], False)
