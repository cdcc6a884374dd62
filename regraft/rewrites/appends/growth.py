"""Finds the results of a function that are one of its inputs, grown along an axis."""

import functools
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.rewrites.checks.shape_checks import with_checks_first
from regraft.rewrites.tvm_repairs.size_aliases import without_size_aliases
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.expressions import (
    all_bindings,
    bindings_of,
    casts_in,
    mention_counts,
    sizes_given_to,
    take_apart,
)

Bound = Mapping[relax.Var, relax.Expr]


@dataclass(frozen=True)
class Chain:
    """The concatenations, slices and writes, in order, that lead from `source` to a result.

    Without steps, the result is not made from an input: it replaces the whole cache.
    """

    source: relax.Expr
    steps: tuple[relax.VarBinding, ...] = ()


@dataclass(frozen=True)
class Branch:
    """A result that is item `index` of the `if` bound to `variable`, with a chain for each arm."""

    variable: relax.Var
    index: int
    arms: tuple[Chain, Chain]
    items: tuple[relax.Var, ...]
    """The variables between the `if` and the result, which nothing else uses."""


@dataclass(frozen=True)
class Growth:
    """The result at `position` is `past`, at most `room` longer along `axis`."""

    past: relax.Var
    position: int
    axis: int
    shape: tuple[tirx.Expr, ...]
    """The shape of the first concatenation, which may say more than the input's own does."""
    room: tirx.Expr
    path: Chain | Branch


def growing_inputs(mod: tvm.IRModule) -> list[str]:
    """The inputs of `main` that would be appended to in place if they were donated."""
    function = donation.entry_points(mod).get("main")
    return [str(each.past.name) for each in growths_in(function)[1]] if function else []


def growths_in(function: relax.Function) -> tuple[relax.Function, list[Growth]]:
    """`function` without the casts that would hide a chain, and at most one growth of each input.

    What the program itself mutates keeps its shape, and so has none.
    """
    shapes = [dimensions(each.ty) for each in function.params]
    if None in shapes or all(isinstance(n, tirx.IntImm) for shape in shapes for n in shape or ()):
        return function, []
    inputs = [x for x in function.params if str(x.name) not in donation.updates(function)]
    function = without_size_aliases(function)
    restated, function = {each.var for each in casts_in(function)}, with_checks_first(function)
    finder, found = _Finder(function, inputs, restated), dict[relax.Var, Growth]()
    for position, result in enumerate(results_of(function.body, finder.bound)):
        if growth := finder.growth(result, position):
            found.setdefault(growth.past, growth)
    return function, list(found.values())


def definitions_in(function: relax.Function) -> dict[relax.Var, relax.Expr]:
    """The value of each variable, but for those of casts that check something."""
    return {each.var: each.value for each in all_bindings(function) if not _checks(each)}


def _checks(binding: relax.Binding) -> bool:
    if not isinstance(binding, relax.MatchCast):
        return False
    # TVM ends each arm of an `if` with a cast that only forgets the sizes of its tuple.
    return not (isinstance(binding.ty, relax.TupleType) and binding.ty.is_base_of(binding.value.ty))


def resolved(expr: relax.Expr, bound: Bound) -> relax.Expr:
    """The last variable of a chain of `a = b` bindings."""
    while isinstance(bound.get(expr), relax.Var):
        expr = bound[expr]
    return expr


def results_of(body: relax.SeqExpr, bound: Bound) -> list[relax.Expr]:
    whole = resolved(body.body, bound)
    written = bound.get(whole, whole)
    return list(written.fields) if isinstance(written, relax.Tuple) else [whole]


def parts_joined(concat: relax.Call, bound: Bound) -> list[relax.Expr]:
    parts = bound.get(concat.args[0], concat.args[0])
    return list(parts.fields) if isinstance(parts, relax.Tuple) else []


class _Finder:
    def __init__(
        self,
        function: relax.Function,
        inputs: Collection[relax.Var],
        restated: Collection[relax.Var],
    ) -> None:
        self._restated = restated
        self.bound, self._inputs = definitions_in(function), set(inputs)
        top = bindings_of(function.body)
        self._casts = {each.var: each.value for each in top if isinstance(each, relax.MatchCast)}
        self._mentions, self._given = mention_counts(function.body), sizes_given_to(function)

    def growth(self, result: relax.Expr, position: int) -> Growth | None:
        path = self._branch(result) or self._chain(result)
        chains = path.arms if isinstance(path, Branch) else (path,)
        joins = [x for chain in chains for x in chain.steps if _operator(x.value) == "concat"]
        sources = {chain.source for chain in chains if chain.steps}
        if not joins or len(sources) != 1:
            return None
        (past,), shape = sources, tuple(dimensions(joins[0].var.ty) or ())
        axis = _axis_of(joins[0].value)
        if axis is None or not all(self._fits(x, shape, axis) for x in chains):
            return None
        rooms = [self._room(chain, axis) for chain in chains]
        if any(room is None for room in rooms):
            return None
        return Growth(past, position, axis, shape, functools.reduce(tirx.max, rooms), path)

    def _branch(self, result: relax.Expr) -> Branch | None:
        items, item = [], result
        while isinstance(item, relax.Var) and self._mentions[item] == 2:  # Bound, and used once.
            items.append(item)
            item = self._casts.get(item, self.bound.get(item))
        if not isinstance(item, relax.TupleGetItem):
            return None
        if not isinstance(branch := self.bound.get(item.tuple_value), relax.If):
            return None
        arms = [results_of(arm, self.bound) for arm in (branch.true_branch, branch.false_branch)]
        if any(len(results) != len(branch.ty.fields) for results in arms):
            return None
        yes, no = (self._chain(results[item.index]) for results in arms)
        return Branch(item.tuple_value, item.index, (yes, no), tuple(items))

    def _chain(self, result: relax.Expr) -> Chain:
        steps, value = list[relax.VarBinding](), resolved(result, self.bound)
        while value not in self._inputs:
            if (earlier := self._before(value)) is None:
                return Chain(result)
            steps.insert(0, relax.VarBinding(value, self.bound[value]))
            value = resolved(earlier, self.bound)
        return Chain(value, tuple(steps))

    def _before(self, value: relax.Expr) -> relax.Expr | None:
        match _operator(call := self.bound.get(value, value)):
            case "concat":
                return next(iter(parts_joined(call, self.bound)), None)
            case "reshape" | "scatter_nd" | "strided_slice":
                return call.args[0]
        return None

    def _fits(self, chain: Chain, shape: tuple[tirx.Expr, ...], axis: int) -> bool:
        """Whether the chain changes only `axis`, in a buffer whose shape the inputs settle."""
        rows = [*shape[:axis], *shape[axis + 1 :]]
        if not all(map(self._is_given, rows)):
            return False
        if not chain.steps:
            return _has_rows(chain.source, rows, axis)
        return all(_has_rows(x.var, rows, axis) and self._keeps(x, axis) for x in chain.steps)

    def _keeps(self, step: relax.VarBinding, axis: int) -> bool:
        """Whether `step` leaves each element where it is in the buffer."""
        match _operator(call := step.value):
            case "concat":
                parts = parts_joined(call, self.bound)
                return _axis_of(call) == axis and all(dimensions(x.ty) for x in parts)
            case "reshape":  # It only restates sizes that have been checked to be equal.
                return step.var in self._restated
            case "scatter_nd":
                points = dimensions(call.args[1].ty)
                return (
                    bool(points) and isinstance(points[-1], tirx.IntImm) and points[-1].value > axis
                )
        return start_of_slice(call, axis) is not None

    def _room(self, chain: Chain, axis: int) -> tirx.Expr | None:
        joins = (x.value for x in chain.steps if _operator(x.value) == "concat")
        added = [part for join in joins for part in parts_joined(join, self.bound)[1:]]
        limits = [self._limit(dimensions(x.ty)[axis]) for x in added or [chain.source]]
        return None if any(x is None for x in limits) else functools.reduce(operator.add, limits)

    def _limit(self, size: tirx.Expr) -> tirx.Expr | None:
        """A size that `size` does not exceed, and that is known before the call."""
        if self._is_given(size):
            return size
        sides = (size.a, size.b) if isinstance(size, tirx.Min) else ()
        return next((x for x in map(self._limit, sides) if x is not None), None)

    def _is_given(self, size: tirx.Expr) -> bool:
        return self._given.issuperset(relax.analysis.tir_vars_in_type(relax.ShapeType([size])))


def start_of_slice(call: relax.Call, axis: int) -> tirx.Expr | None:
    """Where a slice begins, if it takes neighbouring elements along `axis` and cuts no other."""
    x, *tuples = call.args
    if dimensions(x.ty) is None or not all(isinstance(each, relax.Tuple) for each in tuples):
        return None
    axes, begins, _, *optional = ([*each.fields] for each in tuples)
    steps = optional[0] if optional else []
    if len(axes) != 1 or not all(isinstance(n, tirx.IntImm) for n in (*axes, *steps)):
        return None
    if axes[0].value % x.ty.ndim != axis or any(step.value != 1 for step in steps):
        return None
    begin, length = begins[0].astype("int64"), dimensions(x.ty)[axis]
    if call.attrs.assume_inbound:
        return begin
    clamped = tirx.Select(begin < 0, tirx.max(begin + length, 0), tirx.min(begin, length))
    return tvm.sym.Analyzer().simplify(clamped)


def _operator(expr: relax.Expr) -> str:
    return take_apart(expr)[0]


def _axis_of(concat: relax.Call) -> int | None:
    axis = concat.attrs.axis
    return None if axis is None else int(axis) % concat.ty.ndim


def _has_rows(x: relax.Expr, rows: list[tirx.Expr], axis: int) -> bool:
    """Whether the sizes of `x`, but for that of `axis`, are `rows`."""
    sizes = list(dimensions(x.ty) or ())
    others = sizes[:axis] + sizes[axis + 1 :]
    return len(sizes) == len(rows) + 1 and bool(tvm_ffi.structural_equal(others, rows))
