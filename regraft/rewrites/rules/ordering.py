"""Relax's sorts as a `Sort`, which gives positions, and a gather of the values at those."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from regraft.describing.dense.elements import NUMBERS
from regraft.describing.indexed import Indexed, described, scatter
from regraft.describing.views import view_of
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Result,
    checked,
    flatten,
    loops_over,
    unflatten,
)
from regraft.indexing.analysis.dependence import colliding_loops, is_injective
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    atoms,
    is_fixed,
    linear_form,
    loops_in,
    product,
    substitute,
)
from regraft.indexing.integers.nonlinear import Remainder, divide, maximum, minimum
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Sort
from regraft.indexing.scalars import cast
from regraft.matcher import build, capture, op, rule
from regraft.ops.shaping import reshaped
from regraft.rewrites.rules.common import all_at_once

SORTS = ("argsort", "sort", "topk", "median")

T = TypeVar("T")


def _is_sortable(x: Value) -> bool:
    return x.known_shape is not None and bool(x.rank) and x.dtype in NUMBERS and not x.ty.vdevice


_x = capture("x").where(_is_sortable, "having a known shape and a usual dtype")


def _replaced(items: Sequence[T], axis: int, new: T) -> tuple[T, ...]:
    return (*items[:axis], new, *items[axis + 1 :])


def _positions(x: Value, axis: int, kept: Index, descending: bool, dtype: str = "int64") -> Value:
    """Where the first `kept` elements along an axis are, in sorted order."""
    if x.op == "astype" and x.operands[0].dtype == "bool":  # Booleans have a faster kernel.
        x = x.operands[0]
    *rows, along = loops = loops_over([*x.shape[:axis], *x.shape[axis + 1 :], x.shape[axis]])
    keys = Access.at(x, [*rows[:axis], along, *rows[axis:]])
    order = Indexed(Sort.of(loops, keys, kept, descending))
    if axis == len(rows) and dtype == order.dtype:
        return order
    at = loops_over(shape := _replaced(x.shape, axis, kept))
    position = Access.at(order, [*at[:axis], *at[axis + 1 :], at[axis]])
    return Indexed(canonical(Gather(shape, at, cast(position, dtype))))


def _taken(x: Value, axis: int, positions: Value) -> Value:
    at = loops_over(positions.shape)
    position = checked(Load(positions, flatten(at, positions.shape)), x.shape[axis], wraps=False)
    source = Access.at(x, _replaced(at, axis, position))
    return Indexed(canonical(Gather(positions.shape, at, source)))


def _part(x: Value, axis: int, start: Index, length: Index) -> Value:
    """A slice that is checked when it is read, unless it is proved to lie inside the axis."""
    if (start, length) == (0, x.shape[axis]):
        return x
    at = loops_over(shape := _replaced(x.shape, axis, length))
    position = checked(start + at[axis], x.shape[axis], wraps=False)
    return Indexed(canonical(Gather(shape, at, Access.at(x, _replaced(at, axis, position)))))


@rule(op.sort(_x).ignoring())
def sort_by_positions(root: Value, x: Value) -> Value:
    """sort(x) -> x[argsort(x)]"""
    axis = normalised(root, "axis")
    return _taken(x, axis, build.argsort(x, axis, bool(root.attrs["descending"]), "int64"))


@rule(op.topk(_x).ignoring())
def lift_topk(root: Value, x: Value) -> Value:
    """topk(x, k) -> a sort that keeps k positions, and a gather by those"""
    attrs, axis = root.attrs, normalised(root, "axis")
    k = attrs["k"] if attrs["k"] > 0 else x.shape[axis]
    best = _positions(x, axis, minimum(k, x.shape[axis]), bool(attrs["largest"]))
    positions = _part(best, axis, 0, k)
    if attrs["ret_type"] == "values":
        return _taken(x, axis, positions)
    dtype = str((root.ty.fields[1] if attrs["ret_type"] == "both" else root.ty).dtype)
    indices = positions if dtype == "int64" else build.astype(positions, dtype)
    if attrs["ret_type"] == "indices":
        return indices
    return build.tuple([_taken(x, axis, positions), indices])


@rule(op.median(_x).ignoring())
def lift_median(root: Value, x: Value) -> Value | None:
    """median(x) -> the element in the middle of a sort, or the lower of two"""
    axes = root.attrs["axis"]
    if axes is not None and len(axes) != 1:
        return None
    x, axis = (reshaped(x, (product(x.shape),)), 0) if axes is None else (x, axes[0] % len(x.shape))
    half = divide(x.shape[axis] + 1, 2)[0]
    middle = _part(_positions(x, axis, half, descending=False), axis, half - 1, 1)
    if axes is None:
        return reshaped(_taken(x, axis, middle), root.shape)
    shape = middle.shape if root.attrs["keepdims"] else (*x.shape[:axis], *x.shape[axis + 1 :])
    return build.tuple([reshaped(each, shape) for each in (_taken(x, axis, middle), middle)])


@rule(op.argsort(_x).ignoring())
def sort_only_prefix(root: Value, x: Value) -> dict[Value, Value] | None:
    """argsort(x)[:k], x[argsort(x)][:k] -> a sort that keeps only k positions"""
    axis = normalised(root, "axis")
    users = {user: read for user in root.users if (read := _description(user, root))}
    if root.is_kept:  # Only saves time.
        return None
    if len(users) < len(root.users):
        return None
    kept: Index = 0
    for offset in (each for read in users.values() for each in _offsets_read(read, root)):
        kept = maximum(kept, _bound(unflatten(offset, root.shape)[axis], root.shape[axis]))
    if (kept := minimum(kept, root.shape[axis])) in (0, root.shape[axis]):
        return None
    prefix = _positions(x, axis, kept, bool(root.attrs["descending"]), root.dtype)
    return all_at_once({user: _reading(read, root, prefix) for user, read in users.items()})


def _description(user: Value, order: Value) -> Operation | None:
    operation = user.operation if isinstance(user, Indexed) else view_of(user)
    return None if getattr(operation, "base", None) is order else operation


def _offsets_read(operation: Operation, tensor: Value) -> Iterator[Index]:
    for each in (*operation.reads, *atoms(*operation.indices)):
        if isinstance(each, Access | Load) and each.tensor is tensor:
            yield each.offset


def _bound(position: Index, length: Index) -> Index:
    """A size that `position` stays below, on an axis of this `length`."""
    if isinstance(position, Remainder) and at_most(0, position.left):
        position = position.left
    last = substitute(position, lambda atom: atom.extent - 1 if isinstance(atom, Loop) else None)
    return last + 1 if is_fixed(last) and at_most(position, last) else length


def _reading(operation: Operation, whole: Value, prefix: Value) -> Operation:
    """`operation`, finding in `prefix` what it read in `whole`."""

    def moved(offset: Index) -> Index:
        return flatten(unflatten(offset, whole.shape), prefix.shape)

    def reloaded(atom: Atom) -> Index | None:
        if isinstance(atom, Load) and atom.tensor is whole:
            return Load(prefix, moved(substitute(atom.offset, reloaded)))
        return None

    def reread(access: Access) -> Access:
        is_moved = access.tensor is whole
        return replace(access, tensor=prefix, offset=moved(access.offset)) if is_moved else access

    return canonical(operation.substituted(reloaded).map_accesses(reread))


@rule(op.argsort(_x).ignoring())
def lift_argsort(root: Value, x: Value) -> Value:
    """argsort(x) -> a sort, which can compute its keys where it reads them"""
    axis = normalised(root, "axis")
    return _positions(x, axis, x.shape[axis], bool(root.attrs["descending"]), root.dtype)


@rule(scatter("write"))
def write_by_permutation(write: Scatter) -> Value | None:
    """y[argsort(x)] = v -> the same, marked as free of duplicates

    Writes that could meet differ only in where they read one row of positions, which all differ.
    """
    colliding, parts = colliding_loops(write), linear_form(write.target.offset)[0]
    moving = [part for part in parts if not loops_in(part).isdisjoint(colliding)]
    if len(moving) != 1 or not isinstance(place := moving[0], Coordinate):
        return None
    if not isinstance(load := place.index, Load) or not described(load.tensor, Sort):
        return None
    *row, _ = unflatten(load.offset, load.tensor.shape)
    is_one_row = loops_in(*row).isdisjoint(colliding)
    if not is_one_row or not is_injective(Access(load.tensor, load.offset), colliding):
        return None
    return Indexed(replace(write, distinct=True))


_flags = op.astype(capture("mask").has_dtype("bool"), dtype="int64").has_rank(1).named("ones")


@rule(op.argsort(_flags, axis=0, descending=True, dtype="int64"))
def partition_by_scan(ones: Value) -> Value | None:
    """argsort(mask, descending) -> each position written to its place, which a cumsum gives

    This is how the importers spell `nonzero`. The rule is for GPUs, where a sort takes longer.
    """
    if ones.known_shape is None or 0 in ones.shape:
        return None
    [i] = loops_over(ones.shape)
    positions, so_far = build.arange(0, i.extent, 1, "int64"), build.cumsum(ones, 0)
    if_unset = build.add(build.sum(ones), build.subtract(positions, so_far))
    places = build.where(ones.operands[0], build.subtract(so_far, 1), if_unset)
    target = Access(Result(ones.shape, "int64"), Load(places, i))
    return Indexed(Scatter(ones.shape, (i,), Access(positions, i), target, None, distinct=True))
