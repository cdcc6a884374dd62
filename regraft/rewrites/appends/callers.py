"""Adds the two functions that go with one that takes buffers.

One says how much room the buffers need. The other is `main` with its old parameters, for callers
that keep no buffers: it copies each cache into a new one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import tvm
from tvm import relax, tirx

from regraft.graph.sizes import dimensions
from regraft.tvm_helpers.caches import APPEND, ROOM, Cache, caches_of
from regraft.tvm_helpers.modules import module_pass

_PLAN = "regraft.plan"


class Plan(NamedTuple):
    """The types of the original function, and the room after each cache."""

    parameters: Sequence[relax.Type]
    result: relax.Type
    rooms: Sequence[tirx.Expr]


def with_plan(function: relax.Function, plan: Plan) -> relax.Function:
    return function.with_attr(_PLAN, list(plan))


def AddCallers() -> tvm.transform.Pass:
    """Renames a `main` that takes buffers to `APPEND`, and adds `ROOM` and a plain `main`.

    It runs after `UseInPlace`, which lets only an entry point overwrite its parameters.
    """

    def add_callers(mod: tvm.IRModule) -> tvm.IRModule:
        if "main" not in mod or _PLAN not in (mod["main"].attrs or {}):
            return mod
        plan, function = Plan(*mod["main"].attrs[_PLAN]), mod["main"].without_attr(_PLAN)
        builder = relax.BlockBuilder(mod)
        callee = builder.add_func(function.with_attr("global_symbol", APPEND), APPEND)
        fresh = relax.utils.copy_with_new_vars  # No two functions may share a variable.
        builder.add_func(fresh(_room(function, plan)), ROOM)
        main = fresh(_copying(callee, function, plan))
        mod = builder.get()
        del mod["main"]
        mod["main"] = main
        return mod

    return module_pass("regraft.AddCallers", add_callers)


def with_length(ty: relax.TensorType, axis: int, length: tirx.Expr) -> relax.TensorType:
    sizes = [length if at == axis else size for at, size in enumerate(dimensions(ty))]
    return relax.TensorType(sizes, ty.dtype)


def _room(function: relax.Function, plan: Plan) -> relax.Function:
    builder = relax.BlockBuilder()
    with builder.function(ROOM, [relax.Var("sizes", function.params[-1].ty)]):
        builder.emit_func_output(builder.emit(relax.ShapeExpr(plan.rooms)))
    return builder.get()[ROOM]


def _copying(callee: relax.GlobalVar, function: relax.Function, plan: Plan) -> relax.Function:
    """A `main` that copies each cache into a buffer, calls `function`, and slices its results."""
    builder, caches = relax.BlockBuilder(), caches_of(function)
    params = [
        relax.Var(x.name, ty) for x, ty in zip(function.params, plan.parameters, strict=False)
    ]
    is_tuple = isinstance(plan.result, relax.TupleType)
    types = list(plan.result.fields) if is_tuple else [plan.result]
    with builder.function("main", params, dict(function.attrs), pure=function.is_pure):
        arguments = list(params)
        for cache, room in zip(caches, plan.rooms, strict=True):
            ty = function.params[cache.input].ty
            arguments[cache.input] = _with_room(builder, params[cache.input], ty, cache.axis, room)
        sizes = [size for ty in plan.parameters for size in dimensions(ty)]
        starts = [tirx.IntImm("int64", 0)] * len(caches)
        returned = builder.emit(callee(*arguments, relax.ShapeExpr([*sizes, *starts])))
        results = [builder.emit(returned[at]) for at in range(len(returned.ty.fields))]
        for cache, extent in zip(caches, results[len(types) :], strict=True):
            results[cache.output] = _part(builder, results[cache.output], cache, extent)
        results = list(map(builder.match_cast, results, types))
        builder.emit_func_output(builder.emit(relax.Tuple(results)) if is_tuple else results[0])
    return builder.get()["main"]


def _with_room(
    builder: relax.BlockBuilder, past: relax.Var, buffer: relax.Type, axis: int, room: tirx.Expr
) -> relax.Expr:
    """A copy of `past` with `room` more elements, and the other sizes that `buffer` states."""
    erased = builder.match_cast(past, relax.TensorType(None, past.ty.dtype, ndim=past.ty.ndim))
    old = builder.match_cast(erased, with_length(buffer, axis, dimensions(past.ty)[axis]))
    spare = builder.emit(relax.op.zeros(with_length(buffer, axis, room).shape, past.ty.dtype))
    return builder.emit(relax.op.concat([old, spare], axis))


def _part(
    builder: relax.BlockBuilder, buffer: relax.Var, cache: Cache, extent: relax.Var
) -> relax.Expr:
    start, length = (tirx.Var(name, "int64") for name in ("start", "length"))
    vague = builder.match_cast(extent, relax.ShapeType(ndim=2))
    builder.match_cast(vague, relax.ShapeType([start, length]))
    bounds = [cache.axis], [start], [start + length]
    return builder.emit(relax.op.strided_slice(buffer, *bounds, assume_inbound=True))
