"""Concatenations that are really writes: splices, rolls, sliding windows and padding slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from regraft.describing.indexed import as_value, described, gather, tensor_of
from regraft.describing.views import VIEW, origin, trace, view_of, viewed
from regraft.describing.writes import is_used_once
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import (
    Access,
    Coordinate,
    Outside,
    Result,
    checked,
    loops_over,
    unflatten,
)
from regraft.indexing.analysis.composition import at_counters
from regraft.indexing.integers.algebra import Index, Loop, is_fixed
from regraft.indexing.integers.nonlinear import Maximum, Remainder, divisions
from regraft.indexing.integers.slices import Window
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Scatter, as_scatter
from regraft.indexing.tensors import keys
from regraft.matcher import build, capture, op, rest, rule, wildcard
from regraft.rewrites.rules.common import call
from regraft.tvm_helpers.expressions import TUPLE

CONCAT = op.concat([rest("parts")], axis=capture("axis", lambda axis: axis is not None))


@dataclass(frozen=True)
class Part:
    """One operand of a concatenation, as a write into the result."""

    value: Value
    write: Scatter

    def places_in(self, shape: Sequence[Index]) -> Iterator[tuple[Value, Index]]:
        """Each tensor of `shape` that the part is cut from, and how far its elements move."""
        for access in trace(self.write.source):
            shift = self.write.target.offset - access.offset
            if access.tensor.shape == tuple(shape) and is_fixed(shift):
                yield tensor_of(access), shift


def _parts(root: Value, values: Sequence[Value], axis: int) -> list[Part]:
    parts = []
    start: Index = 0
    for value in values:
        loops = loops_over(value.shape)
        positions = [loop + start if loop.position == axis else loop for loop in loops]
        target = Access.at(Result(root.shape, root.dtype), positions)
        write = Scatter(root.shape, loops, Access.at(value, loops), target, None)
        parts += [Part(value, write)] if 0 not in value.shape else []
        start += value.shape[axis]
    return parts


def _written(base: Value | None, writes: Sequence[Scatter]) -> Value | None:
    """A chain of `writes`, each into the result of the one before."""
    for write in writes:
        base = call(replace(write, base=base))
    return base


def _has_a_view(parts: Sequence[Value]) -> bool:
    return len(parts) > 1 and any(origin(part) is not part for part in parts)  # Only saves time.


@rule(op.nn.pad(op.strided_slice(wildcard()).ignoring().named("x"), pad_mode="constant").ignoring())
def pad_slice_by_concat(root: Value, x: Value) -> Value | None:
    """pad(x[a:b]) along one axis -> concat(fill, x[a:b], fill)

    The next two rules can then see a shift, or a write of the fill.
    """
    widths = root.attrs["pad_width"]
    axes = {at // 2 for at, width in enumerate(widths) if width}
    if len(axes) != 1 or min(widths) < 0 or x.known_shape is None:
        return None
    [axis], fill = axes, build.const(root.attrs["pad_value"], root.dtype)
    before, after = (
        [build.broadcast_to(fill, (*x.shape[:axis], width, *x.shape[axis + 1 :]))] if width else []
        for width in widths[2 * axis : 2 * axis + 2]
    )
    joined = build.concat([*before, x, *after], axis)
    return None if joined.known_shape is None else joined  # TVM may not see that the sizes agree.


@rule(CONCAT)
def splice_concat(root: Value, parts: Sequence[Value], axis: int) -> Value | None:
    """concat(x[:a], v, x[b:]) -> x[a:b] = v"""
    pieces = _parts(root, parts, axis) if _has_a_view(parts) else []
    homes = [[x for x, shift in piece.places_in(root.shape) if shift == 0] for piece in pieces]
    x = next((found[0] for found in homes if found), None)
    if x is None:
        return None
    return _written(x, [p.write for p, found in zip(pieces, homes, strict=True) if x not in found])


@rule(CONCAT)
def copy_shifted_parts(root: Value, parts: Sequence[Value], axis: int) -> Value | None:
    """concat(x[k:], x[:k]) and concat(x[k:], v) -> one contiguous copy for each part

    Most of the result must come from x. A rotary embedding's concat(-x[h:], x[:h]) does not, and
    is better left to fuse with its neighbours.
    """
    pieces = _parts(root, parts, axis) if _has_a_view(parts) else []
    moved = [piece for piece in pieces if any(piece.places_in(root.shape))]
    if 2 * sum(estimate(piece.value.shape[axis]) for piece in moved) <= estimate(root.shape[axis]):
        return None
    return _written(None, [piece.write for piece in pieces])


@rule(gather("read"))
def split_rotation(read: Gather) -> Value | None:
    """x[(arange(n) + k) % n] -> two contiguous copies, which is how `roll` is decomposed"""
    if not read.is_view:
        return None
    copies = _unrotated(replace(as_scatter(read), distinct=False))
    return _written(None, copies) if len(copies) > 1 else None


def _unrotated(copy: Scatter) -> list[Scatter]:
    for division in divisions(copy.source.offset):
        for loop in copy.loops:
            shift = division.left - loop
            is_rotated = isinstance(division, Remainder) and division.right == loop.extent
            if is_rotated and isinstance(shift, int) and isinstance(loop.extent, int):
                cut = -shift % loop.extent
                halves = [_along(copy, loop, 0, cut), _along(copy, loop, cut, loop.extent)]
                return [each for half in halves if half.iterations for each in _unrotated(half)]
    return [copy]


def _along(copy: Scatter, loop: Loop, start: int, stop: int) -> Scatter:
    loops = loops_over(stop - start if each == loop else each.extent for each in copy.loops)
    shifted = [new + start if new.position == loop.position else new for new in loops]
    return copy.reindexed(loops, dict(zip(copy.loops, shifted, strict=True)))


@rule(VIEW.where(lambda view: described(viewed(view), Scatter), "viewing a scatter"))
def skip_padding(root: Value) -> Value | None:
    """(concat(spare, x)[maximum(i, -1) + 1] = v)[1:] -> x[i] = v, skipping negative i

    This is how `skip_negative` is said in plain Relax.
    """
    written = as_value(viewed(root))
    write = described(written, Scatter)
    assert write is not None
    padded = as_value(write.base)
    if padded is None or padded.op != "concat" or padded.operands[0].op != TUPLE:
        return None
    axis, (*_, x) = normalised(padded, "axis"), padded.operands[0].operands
    if axis is None or x.shape != root.shape:
        return None
    if not is_used_once(written) or view_of(root) != _without_first(written, axis):
        return None
    positions = list(unflatten(write.target.offset, write.shape))
    slot = positions[axis]
    if not isinstance(slot, Coordinate) or (index := _padded_index(slot.index)) is None:
        return None
    positions[axis] = checked(index, x.shape[axis], False, Outside.PADDING)
    kept = [guard for guard in write.target.guards if guard != slot]
    target = Access.at(Result(x.shape, x.dtype), positions)
    target = at_counters(target, {loop: loop for loop in write.loops}, kept)
    return call(replace(write, shape=x.shape, base=x, target=target))


def _without_first(value: Value, axis: int) -> Gather:
    return keys.select(value, [*[slice(None)] * axis, Window(1, value.shape[axis] - 1)]).read()


def _padded_index(slot: Index) -> Index | None:
    """The `i` of `maximum(i, -1) + 1`."""
    clamped = slot - 1
    if not isinstance(clamped, Maximum) or -1 not in clamped.parts:
        return None
    return clamped.right if clamped.left == -1 else clamped.left


RULES = (pad_slice_by_concat, splice_concat, copy_shifted_parts, split_rotation, skip_padding)
