"""Rewrites a function so that each growing input is a part of a buffer, and is written there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import tvm
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.kernels.code import int64
from regraft.rewrites.appends.callers import Plan, with_length, with_plan
from regraft.rewrites.appends.growth import (
    Chain,
    Growth,
    definitions_in,
    growths_in,
    parts_joined,
    results_of,
    start_of_slice,
)
from regraft.rewrites.checks.shape_checks import check_bindings
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.caches import APPEND, Cache, with_caches
from regraft.tvm_helpers.expressions import take_apart, typed, with_bindings_replaced
from regraft.tvm_helpers.modules import module_pass

Bindings = list[relax.Binding]


def UseBuffers(donate: Sequence[str | int]) -> tvm.transform.Pass:
    """Makes `main` take a buffer for each donated input that grows.

    It runs before `Lower`, to which an append is then a write like any other.
    """

    def use_buffers(mod: tvm.IRModule) -> tvm.IRModule:
        entries = donation.entry_points(mod)
        if not donate or "main" not in entries or APPEND in entries:
            return mod
        donated = donation.requested(entries, donate)["main"]
        function, growths = growths_in(entries["main"])
        if growths := [each for each in growths if each.past in donated]:
            mod = mod.clone()
            mod["main"] = _Rewriter(function, growths).rewritten()
        return mod

    return module_pass("regraft.UseBuffers", use_buffers)


@dataclass(frozen=True)
class _Part:
    """The elements `start` to `start + length` along one axis of a buffer."""

    buffer: relax.Expr
    axis: int
    start: tirx.Expr
    length: tirx.Expr

    @property
    def end(self) -> tirx.Expr:
        return self.start + self.length

    @property
    def extent(self) -> relax.Expr:
        return relax.ShapeExpr([self.start, self.length])

    @property
    def capacity(self) -> tirx.Expr:
        return dimensions(self.buffer.ty)[self.axis]

    def read_into(self, variable: relax.Var) -> relax.Binding:
        bounds = [self.axis], [self.start], [self.end]
        part = relax.op.strided_slice(self.buffer, *bounds, assume_inbound=True)
        return relax.VarBinding(variable, typed(part, variable.ty))


@dataclass
class _NewArm:
    """What one arm of an `if` binds at its end, and what it returns anew, by position."""

    tail: Bindings = field(default_factory=list)
    buffers: dict[int, relax.Expr] = field(default_factory=dict)
    extents: list[relax.Expr] = field(default_factory=list)


@dataclass
class _NewBranch:
    arms: tuple[_NewArm, _NewArm] = field(default_factory=lambda: (_NewArm(), _NewArm()))
    ends: dict[int, tuple[relax.Var, relax.Var]] = field(default_factory=dict)
    """The variables that name a buffer and its extent after the `if`."""


class _Rewriter:
    def __init__(self, function: relax.Function, growths: list[Growth]) -> None:
        self._function, self._growths = function, growths
        self._bound, self._types = definitions_in(function), relax.BlockBuilder()
        self._pasts = {each.past: _in_new_buffer(each) for each in growths}
        self._replaced: dict[relax.Var, Bindings] = {}
        self._slices: dict[relax.Var, list[tuple[relax.Var, relax.Call]]] = {}
        for variable, value in self._bound.items():
            if isinstance(value, relax.Call) and take_apart(value)[0] == "strided_slice":
                self._slices.setdefault(value.args[0], []).append((variable, value))
        self._branches: dict[relax.Var, _NewBranch] = {}

    def rewritten(self) -> relax.Function:
        old, tail = self._function, Bindings()
        ends = {x.position: self._end_of(x, tail) for x in self._growths}
        results = results_of(old.body, self._bound)
        self._drop_results(old.body)
        for branch in map(self._bound.__getitem__, self._branches):
            self._drop_results(branch.true_branch)
            self._drop_results(branch.false_branch)
        function = with_bindings_replaced(old, self._replaced)
        function = with_bindings_replaced(function, self._new_branches(function))
        results = [ends[at][0] if at in ends else x for at, x in enumerate(results)]
        extents = [extent for _, extent in ends.values()]
        returned = self._emit(relax.Tuple([*results, *extents]), tail)
        blocks = [
            relax.BindingBlock(self._start()),
            *function.body.blocks,
            relax.BindingBlock(tail),
        ]
        params = [self._pasts[x].buffer if x in self._pasts else x for x in old.params]
        shapes = [size for each in old.params for size in dimensions(each.ty)]
        sizes = relax.ShapeType([*shapes, *(part.start for part in self._pasts.values())])
        body = typed(relax.SeqExpr(blocks, returned), returned.ty)
        params.append(relax.Var("sizes", sizes))
        new = relax.Function(params, body, None, old.is_pure, old.attrs)
        caches = [Cache(list(old.params).index(x.past), x.position, x.axis) for x in self._growths]
        plan = Plan([x.ty for x in old.params], old.ret_ty, [x.room for x in self._growths])
        return with_plan(with_caches(relax.analysis.remove_all_unused(new), caches), plan)

    def _drop_results(self, body: relax.SeqExpr) -> None:
        """Removes the old tuple of results, which would keep a copy of each cache alive."""
        whole = body.body
        while isinstance(whole.ty, relax.TupleType):
            if not isinstance(value := self._bound.get(whole), relax.Var | relax.Tuple):
                return
            self._replaced[whole], whole = [], value

    def _start(self) -> Bindings:
        """Checks that each buffer has room, and defines the old parameter as its part."""
        bindings, parts = Bindings(), self._pasts
        fits = [parts[x.past].end + x.room <= parts[x.past].capacity for x in self._growths]
        for condition in fits:
            bindings += check_bindings(condition)
        for past, part in parts.items():
            old = relax.Var(past.name, with_length(part.buffer.ty, part.axis, part.length))
            reshaped = typed(relax.op.reshape(old, past.ty.shape), past.ty)
            bindings += [part.read_into(old), relax.VarBinding(past, reshaped)]
        return bindings

    def _written(self, chain: Chain, growth: Growth, tail: Bindings) -> _Part:
        """Replaces the steps that write, and returns where the chain's result then lies."""
        part = self._pasts[growth.past]
        if not chain.steps:
            return self._appended(replace(part, length=int64(0)), chain.source, tail)
        for step in chain.steps:
            operator, new = take_apart(step.value)[0], Bindings()
            if operator == "concat":
                for values in parts_joined(step.value, self._bound)[1:]:
                    part = self._appended(part, values, new)
            elif operator == "scatter_nd":
                part = self._scattered(part, step.value, new)
            elif operator == "strided_slice":
                part = replace(part, start=part.start + start_of_slice(step.value, part.axis))
            part = replace(part, length=dimensions(step.var.ty)[part.axis])
            if new:
                self._replaced[step.var] = [*new, part.read_into(step.var)]
                self._read_slices(step.var, part)
        return part

    def _read_slices(self, whole: relax.Var, part: _Part) -> None:
        """Makes slices of `whole` read the buffer. No rule could prove them to lie in `part`."""
        for variable, call in self._slices.get(whole, ()):
            if (start := start_of_slice(call, part.axis)) is not None:
                length = dimensions(variable.ty)[part.axis]
                cut = replace(part, start=part.start + start, length=length)
                self._replaced[variable] = [cut.read_into(variable)]

    def _appended(self, part: _Part, values: relax.Expr, bindings: Bindings) -> _Part:
        longer = replace(part, length=part.length + dimensions(values.ty)[part.axis])
        write = relax.op.slice_scatter(part.buffer, values, part.end, longer.end, 1, part.axis)
        return replace(longer, buffer=self._emit(typed(write, part.buffer.ty), bindings))

    def _scattered(self, part: _Part, write: relax.Call, bindings: Bindings) -> _Part:
        """The same write in the buffer. An index outside `part` is moved outside the buffer."""

        def emit(expr: relax.Expr) -> relax.Expr:
            return self._emit(expr, bindings)

        def number(size: tirx.Expr) -> relax.Expr:
            vector = relax.op.arange(size, size + 1, int64(1), "int64")
            return emit(typed(vector, relax.TensorType([1], "int64")))

        points = emit(relax.op.astype(write.args[1], "int64"))
        columns = [
            emit(relax.op.strided_slice(points, [points.ty.ndim - 1], [at], [at + 1]))
            for at in range(int(dimensions(points.ty)[-1]))
        ]
        index, length, zero = columns[part.axis], number(part.length), relax.const(0, "int64")
        index = emit(relax.op.where(emit(index < zero), emit(index + length), index))
        is_inside = emit(relax.op.logical_and(emit(index >= zero), emit(index < length)))
        moved = emit(index + number(part.start))
        columns[part.axis] = emit(relax.op.where(is_inside, moved, number(part.capacity)))
        operands = [part.buffer, emit(relax.op.concat(columns, -1)), write.args[2]]
        return replace(
            part, buffer=emit(relax.Call(write.op, operands, write.attrs, ret_ty=part.buffer.ty))
        )

    def _end_of(self, growth: Growth, tail: Bindings) -> tuple[relax.Expr, relax.Expr]:
        """The buffer after the call, and the start and length of the result in it."""
        if isinstance(growth.path, Chain):
            part = self._written(growth.path, growth, tail)
            return part.buffer, self._emit(part.extent, tail)
        branch = self._branches.setdefault(growth.path.variable, _NewBranch())
        for chain, arm in zip(growth.path.arms, branch.arms, strict=True):
            part = self._written(chain, growth, arm.tail)
            arm.buffers[growth.path.index] = part.buffer
            arm.extents.append(self._emit(part.extent, arm.tail))
        ends = relax.Var("buffer", part.buffer.ty), relax.Var("extent", relax.ShapeType(ndim=2))
        branch.ends[growth.path.index] = ends
        self._replaced |= dict.fromkeys(growth.path.items, Bindings())
        return ends

    def _new_branches(self, function: relax.Function) -> dict[relax.Var, Bindings]:
        """Each `if` returns buffers in place of its caches, and their extents after all else."""
        bound, new = definitions_in(function), dict[relax.Var, Bindings]()
        for variable, branch in self._branches.items():
            old, count = bound[variable], len(variable.ty.fields)
            fields = [
                branch.ends[at][0].ty if at in branch.ends else ty
                for at, ty in enumerate(variable.ty.fields)
            ]
            ty = relax.TupleType([*fields, *(extent.ty for _, extent in branch.ends.values())])
            arms = [
                self._new_arm(getattr(old, side), getattr(self._bound[variable], side), arm)
                for side, arm in zip(("true_branch", "false_branch"), branch.arms, strict=True)
            ]
            whole = relax.Var(variable.name, ty)
            new[variable] = [relax.VarBinding(whole, typed(relax.If(old.cond, *arms), ty))]
            for number, (index, ends) in enumerate(branch.ends.items()):
                places = zip(ends, (index, count + number), strict=True)
                new[variable] += [_item(end, whole, at) for end, at in places]
            items = ((x, y) for x, y in bound.items() if isinstance(y, relax.TupleGetItem))
            new |= {
                x: [_item(x, whole, y.index)] for x, y in items if y.tuple_value.same_as(variable)
            }
        return new

    def _new_arm(self, body: relax.SeqExpr, original: relax.SeqExpr, arm: _NewArm) -> relax.SeqExpr:
        results = [arm.buffers.get(at, x) for at, x in enumerate(results_of(original, self._bound))]
        returned = self._emit(relax.Tuple([*results, *arm.extents]), arm.tail)
        blocks = [*body.blocks, relax.BindingBlock(arm.tail)]
        return typed(relax.SeqExpr(blocks, returned), returned.ty)

    def _emit(self, expr: relax.Expr, bindings: Bindings) -> relax.Var:
        expr = self._types.normalize(expr)
        bindings.append(relax.VarBinding(relax.Var("appended", expr.ty), expr))
        return bindings[-1].var


def _in_new_buffer(growth: Growth) -> _Part:
    past, axis = growth.past, growth.axis
    start, capacity = (tirx.Var(f"{past.name}_{name}", "int64") for name in ("start", "capacity"))
    ty = with_length(relax.TensorType(growth.shape, past.ty.dtype), axis, capacity)
    return _Part(relax.Var(past.name, ty), axis, start, dimensions(past.ty)[axis])


def _item(variable: relax.Var, whole: relax.Var, index: int) -> relax.Binding:
    return relax.VarBinding(variable, relax.TupleGetItem(whole, index))
