"""Moves the checks of a function's sizes to its start, so that rules can use what they establish.

A cast that only checks becomes a view, and a size that the checks settle is simplified.
Only checks on the parameters' sizes can move.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.tvm_helpers.expressions import (
    bindings_of,
    casts_in,
    mention_counts,
    parts_of,
    sizes_given_to,
    typed,
    with_bindings_replaced,
)

Replacements = dict[relax.Var, list[relax.Binding]]


def with_checks_first(function: relax.Function) -> relax.Function:
    if not casts_in(function):
        return function
    known = sizes_given_to(function)
    views, conditions = _casts_as_views(function, known)
    required = list(_required(function, known))
    viewed = with_bindings_replaced(function, views)
    settled = _with_sizes_settled(viewed, required)
    if not views and settled is viewed:
        return function
    conditions += [] if settled is viewed else required
    checks = relax.BindingBlock(
        [binding for each in conditions for binding in check_bindings(each)]
    )
    body = typed(relax.SeqExpr([checks, *settled.body.blocks], settled.body.body), settled.body.ty)
    return relax.Function(settled.params, body, settled.ret_ty, settled.is_pure, settled.attrs)


def _top_level_casts(function: relax.Function) -> Mapping[relax.Var, relax.MatchCast]:
    return {x.var: x for x in bindings_of(function.body) if isinstance(x, relax.MatchCast)}


def _casts_as_views(
    function: relax.Function, known: set[tirx.Var]
) -> tuple[Replacements, list[tirx.Expr]]:
    """A reshape for each cast that only checks, and the conditions that those casts checked."""
    casts, counts = _top_level_casts(function), mention_counts(function.body)
    views, conditions = Replacements(), []
    for cast in casts.values():
        # Importers first forget the sizes, or TVM would take the cast for a definition.
        vague = casts.get(cast.value) if dimensions(cast.value.ty) is None else None
        x = (vague or cast).value
        if _only_checks(x.ty, cast.ty, known):
            pairs = zip(dimensions(x.ty), dimensions(cast.ty), strict=True)
            conditions += [tirx.EQ(*pair) for pair in pairs if not tvm_ffi.structural_equal(*pair)]
            view = relax.Call(tvm.ir.Op.get("relax.reshape"), [x, cast.ty.shape], ret_ty=cast.ty)
            views[cast.var] = [relax.VarBinding(cast.var, view)]
            if vague and counts[vague.var] == 2:  # Where it is bound, and here.
                views[vague.var] = []
    return views, conditions


def _only_checks(old: relax.Type, new: relax.Type, known: set[tirx.Var]) -> bool:
    if not isinstance(old, relax.TensorType) or not isinstance(new, relax.TensorType):
        return False
    if not all(isinstance(each.shape, relax.ShapeExpr) for each in (old, new)):
        return False
    if (old.ndim, old.dtype, old.vdevice) != (new.ndim, new.dtype, new.vdevice):
        return False
    pairs = zip(dimensions(old), dimensions(new), strict=True)
    if any(tvm.sym.Analyzer().can_prove(tirx.NE(*pair)) for pair in pairs):
        return False
    return known.issuperset(relax.analysis.tir_vars_in_type(relax.TupleType([old, new])))


def check_bindings(condition: tirx.Expr) -> list[relax.Binding]:
    """A check of `condition`, as the importers write one: `1 if condition else 0` must match 1."""
    one, zero = (tirx.IntImm("int64", number) for number in (1, 0))
    shape, wanted = relax.ShapeExpr([tirx.Select(condition, one, zero)]), relax.ShapeType([one])
    verdict = relax.Var("verdict", shape.ty)
    return [
        relax.VarBinding(verdict, shape),
        relax.MatchCast(relax.Var("required", wanted), verdict, wanted),
    ]


def _required(function: relax.Function, known: set[tirx.Var]) -> Iterator[tirx.Expr]:
    for condition in map(_condition_of, _top_level_casts(function).values()):
        if condition is not None and known >= {*parts_of(condition, tirx.Var)}:
            yield condition


def _condition_of(cast: relax.MatchCast) -> tirx.Expr | None:
    """What a cast requires, if it has the form of `check_bindings`."""
    found, wanted = (list(dimensions(each.ty) or ()) for each in (cast.value, cast))
    if not (isinstance(cast.ty, relax.ShapeType) and len(found) == 1 == len(wanted)):
        return None
    [verdict] = found
    is_verdict = isinstance(verdict, tirx.Select) and tvm_ffi.structural_equal(
        [verdict.true_value, verdict.false_value], [*wanted, tirx.IntImm("int64", 0)]
    )
    return verdict.condition if is_verdict and wanted[0].value == 1 else None


def holds_once_checked(body: relax.SeqExpr, claim: tirx.Expr) -> bool:
    """Whether the checks that `body` starts with prove `claim`."""
    leading = takewhile(lambda each: isinstance(each.var.ty, relax.ShapeType), bindings_of(body))
    conditions = (_condition_of(x) for x in leading if isinstance(x, relax.MatchCast))
    with _assuming([each for each in conditions if each is not None]) as prover:
        return bool(prover.can_prove(claim))


@contextmanager
def _assuming(facts: list[tirx.Expr]) -> Iterator[tvm.sym.Analyzer]:
    prover = tvm.sym.Analyzer()
    with ExitStack() as scopes:
        for fact in facts:
            scopes.enter_context(prover.constraint_scope(fact))
        yield prover


def _with_sizes_settled(function: relax.Function, facts: list[tirx.Expr]) -> relax.Function:
    """`function` with the sizes that `facts` decide simplified; the same object if none are."""
    settled: list[tirx.Expr] = []

    def settle(extreme: tirx.Expr) -> tirx.Expr:
        for low, high in ((extreme.a, extreme.b), (extreme.b, extreme.a)):
            if prover.can_prove(low <= high):
                settled.append(extreme)
                return low if isinstance(extreme, tirx.Min) else high
        return extreme

    def fold(quotient: tirx.Expr) -> tirx.Expr:
        bounds = prover.const_int_bound(quotient)
        if bounds.min_value != bounds.max_value:
            return quotient
        settled.append(quotient)
        return tirx.IntImm(quotient.ty, bounds.min_value)

    def decide(choice: tirx.Expr) -> tirx.Expr:
        # TVM's virtual machine does not compute a size that has no symbol left.
        return choice if parts_of(choice, tirx.Var) else prover.simplify(choice)

    with _assuming(facts) as prover:
        changes = [(tirx.Min, settle), (tirx.Max, settle), (tirx.FloorDiv, fold)]
        changes += [(tirx.Select, decide)]
        body = tvm_ffi.structural_map(function.body, changes) if facts else function.body
    if not settled:
        return function
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
