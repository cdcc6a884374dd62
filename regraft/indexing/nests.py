"""Reshaping a loop nest without changing what it computes, and its one canonical shape."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

from regraft.indexing.access import Load, loops_over
from regraft.indexing.analysis.dependence import colliding_loops, magnitude
from regraft.indexing.caching import shared
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    Symbol,
    atoms,
    linear_form,
    loops_in,
    stride_of,
    substitute,
)
from regraft.indexing.integers.nonlinear import divisions, exact_quotient
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.ordering import Sort
from regraft.indexing.scalars import Fold, Reduce, Scalar, apply, map_folds, number

AnyOperation = TypeVar("AnyOperation", bound=Operation)
AnyNest = TypeVar("AnyNest", bound=Operation | Reduce)

_TYPICAL_SIZE = 1009


def canonical(operation: AnyOperation) -> AnyOperation:
    """`operation` with the fewest divisions, then the fewest loops, writing in memory order.

    Spellings that do the same work end in the same nest.
    """
    if operation.body.height:
        operation = replace(operation, body=map_folds(operation.body, _canonical_fold))
    if isinstance(operation, Sort):  # Its loops say where one row ends and the next begins.
        return operation
    operation = _drop_unit_loops(split_divided_loops(operation))
    if isinstance(operation, Scatter):
        operation = reordered(operation, _in_memory_order(operation))
    return _merge_loops(operation)


def _canonical_fold(fold: Reduce | Fold) -> Scalar:
    if isinstance(fold, Fold):
        return fold.in_scope(fold.height)
    split = _drop_unit_loops(split_divided_loops(fold))
    if split.loops:
        return _merge_loops(split).in_scope(split.height)
    # A sum starts from 0.0, and so is never -0.0.
    is_sum = split.reduction == "add" and "float" in split.dtype
    return apply("add", split.body, number(0, split.dtype)) if is_sum else split.body


def _renumbered(nest: Operation | Reduce, sizes: Iterable[Index]) -> tuple[Loop, ...]:
    """Loops of these `sizes` to take the place of those of `nest`."""
    return loops_over(sizes, nest.loops[0].scope if nest.loops else 0)


def _reindexed(nest: AnyNest, loops: Sequence[Loop], counters: Sequence[Index]) -> AnyNest:
    return cast(AnyNest, nest.reindexed(loops, dict(zip(nest.loops, counters, strict=True))))


def reordered(nest: AnyNest, order: Sequence[Loop]) -> AnyNest:
    """`nest` under the loops in `order`. A loop left out stays at zero."""
    if tuple(order) == nest.loops:
        return nest
    loops = _renumbered(nest, (loop.extent for loop in order))
    new = dict(zip(order, loops, strict=True))
    return _reindexed(nest, loops, [new.get(loop, 0) for loop in nest.loops])


def _drop_unit_loops(nest: AnyNest) -> AnyNest:
    return reordered(nest, [loop for loop in nest.loops if loop.extent != 1])


def split_divided_loops(
    nest: AnyNest, indices: Callable[[AnyNest], Iterable[Index]] = lambda nest: nest.indices
) -> AnyNest:
    """Split loops until none that could be split is divided in `indices`: i // 4 becomes a loop."""
    while split := _find_split(tuple(indices(nest)), nest.loops):
        loop, outer, inner = split
        at = nest.loops.index(loop)
        sizes = [each.extent for each in nest.loops]
        loops = _renumbered(nest, [*sizes[:at], outer, inner, *sizes[at + 1 :]])
        counters = [*loops[:at], loops[at] * inner + loops[at + 1], *loops[at + 2 :]]
        nest = _reindexed(nest, loops, counters)
    return nest


@shared
def _find_split(
    indices: tuple[Index, ...], loops: tuple[Loop, ...]
) -> tuple[Loop, Index, Index] | None:
    for division in divisions(*indices):
        for part, stride in linear_form(division.left)[0].items():
            inner = exact_quotient(division.right, magnitude(stride) or 0)
            if inner is None and stride == division.right + 1:  # It walks down diagonals.
                inner = division.right
            if isinstance(part, Loop) and part in loops and inner is not None and inner != 1:
                outer = exact_quotient(part.extent, inner)
                if outer not in (None, 0, 1):
                    assert outer is not None
                    return part, outer, inner
    return None


def _merge_loops(nest: AnyNest) -> AnyNest:
    for at in reversed(range(len(nest.loops) - 1)):
        outer, inner = nest.loops[at : at + 2]
        if _step_together(tuple(nest.indices), outer, inner):
            sizes = [loop.extent for loop in nest.loops]
            loops = _renumbered(nest, [*sizes[:at], outer.extent * inner.extent, *sizes[at + 2 :]])
            nest = _reindexed(nest, loops, [*loops[:at], 0, *loops[at:]])
    return nest


@shared
def _step_together(indices: tuple[Index, ...], outer: Loop, inner: Loop) -> bool:
    """Whether everywhere the two loops appear as `outer * inner.extent + inner`."""
    nested = (part for atom in atoms(*indices) for part in atom.parts)
    for index in itertools.chain(indices, nested):
        strides, _ = linear_form(index)
        if strides.get(outer, 0) != strides.get(inner, 0) * inner.extent:
            return False
        if any(not isinstance(part, Atom) and {outer, inner} & loops_in(part) for part in strides):
            return False
    return True


def _in_memory_order(scatter: Scatter) -> tuple[Loop, ...]:
    """The loops by how far they move the target; those that may collide stay together."""
    return _by_span(scatter.target.offset, scatter.loops, colliding_loops(scatter))


@shared
def _by_span(
    offset: Index, loops: tuple[Loop, ...], colliding: tuple[Loop, ...]
) -> tuple[Loop, ...]:
    indexed = [loop for loop in loops if loop in colliding or stride_of(offset, loop) == 0]
    groups = [[loop] for loop in loops if loop not in indexed] + [indexed]

    def span(group: list[Loop]) -> int:
        strides = linear_form(offset)[0].items()
        moved = [
            abs(estimate(stride))
            for part, stride in strides
            if part in group or (group is indexed and loops_in(part) & {*group})
        ]
        return max(moved, default=2**63)

    return tuple(loop for group in sorted(groups, key=span, reverse=True) for loop in group)


def estimate(size: Index) -> int:
    """A plausible value of a fixed index, for choices that affect only speed."""
    if isinstance(size, int):
        return size
    value = substitute(size, lambda atom: _TYPICAL_SIZE if isinstance(atom, Symbol) else None)
    assert isinstance(value, int), f"{size} is not fixed"
    return value


def likely_length(size: Index) -> int:
    """Like `estimate`, but positive: `n - 2048` is not likely to be empty."""
    value = estimate(size)
    return value if value > 0 else 1 if isinstance(size, int) else _TYPICAL_SIZE


def divides_a_loop(operation: Operation) -> bool:
    """Whether some address divides a loop counter, which is slow and hides contiguous rows."""
    offsets = [access.offset for access in operation.accesses]
    offsets += [atom.offset for atom in atoms(*operation.indices) if isinstance(atom, Load)]
    return any(
        isinstance(part, Loop)
        for division in divisions(*offsets)
        for part in linear_form(division.left)[0]
    )
