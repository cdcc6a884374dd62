"""Keeps TVM's fusion from breaking a function at a `match_cast`."""

import tvm
import tvm_ffi
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.sizes import dimensions, size_variables
from regraft.graph.value import FENCE, INPUT, MATCH_CAST, Value
from regraft.graph.writing import OUTSIDE_DATAFLOW, edit_function, everywhere, is_in_dataflow
from regraft.rewrites.aliasing import constants
from regraft.tvm_helpers.expressions import ALIAS, casts_in, with_bindings_replaced
from regraft.tvm_helpers.modules import map_functions, module_pass


def pin_definitions_of_sizes(graph: Graph) -> None:
    """Takes the casts that define sizes out of dataflow blocks, where `FuseOps` reorders them."""
    for definition in (each for value in graph.values for each in value.needs):
        if is_in_dataflow(graph, definition):
            definition.block, graph.is_changed = OUTSIDE_DATAFLOW, True


def with_cast_operands_exposed(function: relax.Function) -> relax.Function:
    """`function` with each tensor that a cast reads among the outputs of its dataflow block.

    `FuseOps` sees no edge into a cast, and would hide the tensor inside a fused function.
    """
    exposed = {
        x: relax.Var(x.name, x.ty)
        for cast in casts_in(function)
        if isinstance(x := cast.value, relax.DataflowVar) and isinstance(x.ty, relax.TensorType)
    }
    if not exposed:
        return function
    return tvm_ffi.structural_map(function, (relax.Var, lambda var: exposed.get(var, var)))


def ProtectCasts() -> tvm.transform.Pass:
    """Keeps TVM's fusion from moving or hiding what a `match_cast` needs, as `Lower` does."""

    def protect(name: str, function: relax.Function) -> relax.Function:
        if not casts_in(function):
            return function
        pinned = edit_function(function, everywhere(pin_definitions_of_sizes))
        return with_cast_operands_exposed(pinned)

    return module_pass("regraft.ProtectCasts", lambda mod: map_functions(mod, protect))


def with_opaque_casts(function: relax.Function) -> relax.Function:
    """`function` with a cast that forgets all sizes before each one that equates two.

    From a cast of (m,) to (n,), `FuseTIR` learns to write m for n, but only in later types. The
    result of a write then no longer has the type of its base, and cannot be in place.
    """
    chosen = [cast for cast in casts_in(function) if _equates_sizes(cast)]
    # Through a second cast, a constant makes the VM's compiler try to free it, and fail.
    folded = _folded_variables(function) if chosen else set()
    split = {cast.var: _in_two(cast) for cast in chosen if cast.var not in folded}
    return with_bindings_replaced(function, split)


def _in_two(cast: relax.MatchCast) -> list[relax.Binding]:
    vague = relax.Var("vague", _without_sizes(cast.ty))
    return [relax.MatchCast(vague, cast.value, vague.ty), relax.MatchCast(cast.var, vague, cast.ty)]


def _folded_variables(function: relax.Function) -> set[relax.Var]:
    """The variables that may come to name a constant tensor."""
    found: set[relax.Var] = set()

    def is_static(value: Value) -> bool:
        while value.op in (ALIAS, FENCE, MATCH_CAST):
            value = value.inputs[0]
        shape = value.known_shape
        return value.op == INPUT or (shape is not None and all(isinstance(n, int) for n in shape))

    def collect(graph: Graph) -> None:
        bound = (each for each in constants(graph, frozenset(found)) if each.var is not None)
        found.update([each.var for each in bound if is_static(each)])

    edit_function(function, everywhere(collect))
    return found


def _equates_sizes(cast: relax.MatchCast) -> bool:
    known = cast.value.ty
    is_news = _has_sizes(known) and not tvm_ffi.structural_equal(known, cast.ty)
    return is_news and bool(size_variables(cast.ty))


def _has_sizes(ty: relax.Type) -> bool:
    if isinstance(ty, relax.TupleType):
        return any(map(_has_sizes, ty.fields))
    return dimensions(ty) is not None


def _without_sizes(ty: relax.Type) -> relax.Type:
    if isinstance(ty, relax.TupleType):
        return relax.TupleType([_without_sizes(field) for field in ty.fields])
    if isinstance(ty, relax.TensorType):
        return relax.TensorType(None, ty.dtype, ty.vdevice, ty.ndim)
    return relax.ShapeType(ndim=ty.ndim) if isinstance(ty, relax.ShapeType) else ty
