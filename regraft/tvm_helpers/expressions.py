"""Relax expressions: their operators and operands, their side effects, and their bindings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

# The kinds of expression that are not calls of a named operator.
CONSTANT = "constant"
LITERAL = "literal"  # A shape, a number, a string or a function's name, written in place.
TUPLE = "tuple"
TUPLE_ITEM = "tuple_item"
CALL = "call"  # Of a function, which is the first operand.
NESTED = "nested"  # An `if` or a local function. Its operands are the variables it captures.
ALIAS = "alias"

# TVM calls these pure, but moving a read across one changes what is read.
IN_PLACE_CALLS = ("call_tir_inplace", "call_inplace_packed")

_array_item = tvm_ffi.get_global_func("ffi.ArrayGetItem")


def listed(array: Sequence[Any]) -> list[Any]:
    """A TVM array as a list. Its own iterator asks for the length again at every element."""
    return [_array_item(array, at) for at in range(len(array))]


def identity(expr: relax.Expr) -> int:
    """A key for a live expression. TVM's `==` looks at types first, which is slow."""
    return expr.__chandle__()  # type: ignore[no-any-return]


def take_apart(expr: relax.Expr) -> tuple[str, Sequence[relax.Expr]]:
    if isinstance(expr, relax.Call):
        if not isinstance(callee := expr.op, tvm.ir.Op):
            return CALL, [callee, *listed(expr.args)]
        name = str(callee.name)
        if name.startswith("relax.") or not tvm.ir.is_prim_expr(expr):
            return name.removeprefix("relax."), listed(expr.args)
    if isinstance(expr, relax.Var):
        return ALIAS, [expr]
    if isinstance(expr, relax.Tuple):
        return TUPLE, listed(expr.fields)
    if isinstance(expr, relax.TupleGetItem):
        return TUPLE_ITEM, [expr.tuple_value]
    if isinstance(expr, relax.If | relax.Function | relax.SeqExpr):
        return NESTED, listed(relax.analysis.free_vars(expr))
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
    """Whether evaluating `expr` may change a tensor or anything else."""
    if op == NESTED:
        return any(has_effects(take_apart(call)[0], call) for call in parts_of(expr, relax.Call))
    if op == LITERAL or not isinstance(expr, relax.Call):
        return False
    if op == CALL:
        callees = _callees.get()
        return callees is None or callees.has_effects(expr.op)
    if op not in _is_pure:
        _is_pure[op] = bool(expr.op.get_attr("FPurity"))
    return not _is_pure[op]


_is_pure: dict[str, bool] = dict.fromkeys([*IN_PLACE_CALLS, "invoke_pure_closure"], False)


def parts_of(expr: relax.Expr, kind: type) -> list[relax.Expr]:
    """The expressions of this kind in `expr`, at any depth."""
    parts: list[relax.Expr] = []
    relax.analysis.post_order_visit(expr, parts.append)
    return [each for each in parts if isinstance(each, kind)]


def bindings_of(body: relax.SeqExpr) -> list[relax.Binding]:
    return [binding for block in body.blocks for binding in listed(block.bindings)]


def all_bindings(expr: relax.Expr) -> list[relax.Binding]:
    """The bindings in `expr`, with those of its branches and local functions."""
    return [binding for body in parts_of(expr, relax.SeqExpr) for binding in bindings_of(body)]


def casts_in(expr: relax.Expr) -> list[relax.MatchCast]:
    return [binding for binding in all_bindings(expr) if isinstance(binding, relax.MatchCast)]


def mention_counts(body: relax.SeqExpr) -> Counter[relax.Var]:
    """How often each variable appears in `body`, counting the binding that defines it."""
    mentions: list[relax.Var] = []
    tvm_ffi.structural_walk(body, (relax.Var, mentions.append))
    return Counter(mentions)


def sizes_given_to(function: relax.Function) -> set[tirx.Var]:
    """The symbolic sizes that the shapes of the arguments define."""
    types = relax.TupleType([each.ty for each in function.params])
    return set(relax.analysis.definable_tir_vars_in_type(types))


def typed(expr: relax.Expr, ty: relax.Type) -> relax.Expr:
    """Gives a new expression a type that is known to be right, in place of TVM's inference."""
    relax.expr._update_type(expr, ty)
    return expr


def with_bindings_replaced(
    function: relax.Function, new: Mapping[relax.Var, Sequence[relax.Binding]]
) -> relax.Function:
    """`function` with other bindings in place of those that bind some variables."""

    def replaced(block: relax.BindingBlock) -> relax.BindingBlock:
        return type(block)([each for old in block.bindings for each in new.get(old.var, [old])])

    return tvm_ffi.structural_map(function, (relax.BindingBlock, replaced)) if new else function


class _Callees:
    """Finds a callee's effects from its body: one marked pure may still hold an in-place call."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._functions = dict(mod.functions_items())
        self._known: dict[relax.GlobalVar, bool] = {}

    def has_effects(self, callee: relax.Expr) -> bool:
        function = self._functions.get(callee)
        if not isinstance(function, relax.Function) or not function.is_pure:
            return True
        if callee not in self._known:
            self._known[callee] = True  # What a recursive call sees.
            is_offloaded = "Codegen" in (function.attrs or {})
            self._known[callee] = not is_offloaded and has_effects(NESTED, function)
        return self._known[callee]


_callees: ContextVar[_Callees | None] = ContextVar("callees", default=None)


@contextmanager
def within(mod: tvm.IRModule) -> Iterator[None]:
    """Lets `has_effects` look up callees in `mod`. Otherwise it assumes that every one has some."""
    token = _callees.set(_Callees(mod))
    try:
        yield
    finally:
        _callees.reset(token)
