"""Checking a rule's replacements, and putting them into the graph."""

import graphlib
from collections.abc import Mapping, Sequence

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.graph.graph import Graph, ValueGraph, in_order
from regraft.graph.sizes import agree_on_samples, dimensions, to_expr
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index
from regraft.matcher import Declined, RuleError, build, require
from regraft.rewrites.aliasing import may_be_overwritten
from regraft.rewrites.checks.shape_checks import holds_once_checked
from regraft.tvm_helpers.expressions import (
    CONSTANT,
    IN_PLACE_CALLS,
    LITERAL,
    TUPLE,
    TUPLE_ITEM,
    has_effects,
)

Changes = Mapping[Value, Value]


def with_fields(changes: Changes) -> Changes:
    """Where a tuple is replaced by one that is written out, its items become those fields."""
    if all(new.op != TUPLE for new in changes.values()):  # Only saves time.
        return changes
    pairs = list(changes.items())
    for old, new in pairs:
        if new.op == TUPLE and can_stand_for(new, old):
            items = (user for user in old.users if user.op == TUPLE_ITEM and user not in changes)
            pairs += [(item, new.operands[item.attrs["index"]]) for item in items]
    # The items go first, so that each field takes the place and the name of one.
    items_first = [*reversed(pairs[len(changes) :]), *changes.items()]
    return {old: new for old, new in items_first if old is not new}


def with_old_sizes(graph: ValueGraph, changes: Changes) -> Changes:
    """Reshapes each replacement whose sizes are the old ones in a form that no proof sees through.

    TVM spells the length of one slice in many ways, and its users are typed in terms of one.
    And an old size may be a number only because the function's checks allow no other.
    """
    return {
        old: build.reshape(new, old.shape) if _is_respelt(graph, new, old) else new
        for old, new in changes.items()
    }


def _is_respelt(graph: ValueGraph, new: Value, old: Value) -> bool:
    if not isinstance(graph, Graph) or new.known_shape is None or old.known_shape is None:
        return False
    if new.shape == old.shape or new.rank != old.rank or can_stand_for(new, old):
        return False
    sizes = zip(new.shape, old.shape, dimensions(new.ty), dimensions(old.ty), strict=True)
    return all(
        agree_on_samples(one, other) or holds_once_checked(graph.body, tirx.EQ(*as_typed))
        for one, other, *as_typed in sizes
    )


def fresh_values(changes: Changes) -> list[Value]:
    """What the replacements are built from that is not yet in the graph; operands first."""
    return list(in_order(list(changes.values()), skip=lambda value: value.is_live))


def check(rule: str, graph: ValueGraph, changes: Changes, fresh: Sequence[Value]) -> None:
    """Raise `RuleError` if the replacements do not fit, and decline if they are not safe here."""
    for old, new in changes.items():
        if not old.is_live:
            raise RuleError(f"rule {rule} replaced {old}, which is not in the graph")
        if not can_stand_for(new, old):
            raise RuleError(f"rule {rule} replaced {old}, a {old.ty}, with a {new.ty}")
        if objection := graph.objection(old, new):
            raise Declined(objection)
    for value in filter(_is_impure, fresh):
        if not any(old.has_effects for old in changes):
            raise RuleError(f"rule {rule} put {value.op}, which has side effects, among pure calls")
    if graph.has_effects:
        _require_no_interference(changes, fresh)
    require(not _closes_a_cycle(changes, fresh), "the replacement depends on what it replaces")


def _is_impure(value: Value) -> bool:
    return value.op not in IN_PLACE_CALLS and has_effects(value.op, value.expr)


def _require_no_interference(changes: Changes, fresh: Sequence[Value]) -> None:
    for old, new in changes.items():
        require(not shares_too_much(old, new), "a call with side effects may write into it")
    sources = [source for value in fresh for source in value.inputs]
    involved = [*changes, *changes.values(), *sources]
    epochs = {each.epoch for each in involved if each.is_live and not _is_fixed(each)}
    require(len(epochs) <= 1, "it would move a computation across a call with side effects")


def _is_fixed(value: Value) -> bool:
    return value.resolved.op in (CONSTANT, LITERAL)


def shares_too_much(old: Value, new: Value) -> bool:
    """Whether making one tensor of these two would let a write to one show in the other."""
    is_shared = new.is_live or new.op == CONSTANT
    return is_shared and any(may_be_overwritten(each, old.epoch) for each in (old, new))


def apply(graph: ValueGraph, changes: Changes, fresh: Sequence[Value]) -> list[Value]:
    """Replace. Fresh values keep reading the old ones. Returns the values that lost a reader."""
    for old, new in changes.items():
        graph.attach(new, beside=old)
    spare, relieved = set(fresh), []
    for old, new in changes.items():
        if old.is_live:
            graph.attach(new, beside=old)
            relieved += graph.replace(old, new, spare)
    for new in changes.values():
        graph.collect(new)
    return [value for value in relieved if value.is_live]


def can_stand_for(new: Value, old: Value) -> bool:
    """Whether `new` has the type of `old`, or one that says more."""
    if old.is_onnx or new.is_onnx:
        return old.is_onnx and new.is_onnx and not _are_known_to_differ(new, old)
    if tvm_ffi.structural_equal(new.ty, old.ty):
        return True
    if not isinstance(old.ty, relax.TensorType) or not isinstance(new.ty, relax.TensorType):
        return bool(old.ty.is_base_of(new.ty))
    if old.dtype not in ("", new.dtype) or old.rank not in (None, new.rank):
        return False
    if old.known_shape is None or new.known_shape is None:
        return old.known_shape is None
    return all(map(_are_equal, old.shape, new.shape))


def _are_known_to_differ(new: Value, old: Value) -> bool:
    """ONNX's inference leaves much open, and gives one size several names."""
    if new.is_tuple or old.is_tuple or (new.dtype and old.dtype not in ("", new.dtype)):
        return True
    if new.known_shape in (None, old.known_shape) or old.known_shape is None:
        return False
    pairs = zip(new.shape, old.shape, strict=False)
    differs = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    return differs or new.rank != old.rank


def _are_equal(one: Index, other: Index) -> bool:
    if one == other:  # Only saves time.
        return True
    return bool(tvm.sym.Analyzer().can_prove_equal(to_expr(one), to_expr(other)))


def _is_built_from_upstream(old: Value, new: Value, fresh: Sequence[Value]) -> bool:
    """The usual case, which needs no search for a cycle."""
    sources = [new, *(source for value in fresh for source in value.inputs)]
    return all(
        not each.is_live or each.level < old.level or each is old or old in each.readers
        for each in sources
    )


def _closes_a_cycle(changes: Changes, fresh: Sequence[Value]) -> bool:
    """Only a value at or above the level of a replaced one can depend on it."""
    if len(changes) == 1 and all(_is_built_from_upstream(*pair, fresh) for pair in changes.items()):
        return False
    floor = min(old.level for old in changes)
    new = set(fresh)
    edges = []
    reached = list(dict.fromkeys(changes.values()))
    seen = set(reached)
    for value in reached:
        for source in (*value.inputs, *value.needs):
            source = source if value in new else changes.get(source, source)
            if source in new or source.level >= floor or source in changes.values():
                edges.append((value, source))
                reached += [] if source in seen else [source]
                seen.add(source)
    if all(value in new for value, _ in edges):  # Only saves time.
        return False
    order = graphlib.TopologicalSorter[Value]()
    for edge in edges:
        order.add(*edge)
    try:
        order.prepare()
    except graphlib.CycleError:
        return True
    return False
