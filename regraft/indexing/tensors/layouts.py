"""An access axis by axis, for tensor operators: which axes are whole, sliced or indexed."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from regraft.indexing.access import Access, Coordinate, Load, strides
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    Shape,
    is_fixed,
    linear_form,
    loops_in,
    product,
    substitute,
    total,
)
from regraft.indexing.tensors.axes import Axis, axes_of


class Run(NamedTuple):
    """The position `start + step * loop`; without a loop, just `start`."""

    start: Index
    step: int = 1
    loop: Loop | None = None

    @property
    def length(self) -> Index:
        return 1 if self.loop is None else self.loop.extent

    @property
    def stop(self) -> Index:
        """One past the last position, in the direction of the step."""
        return self.start + self.step * (self.length - 1) + (1 if self.step > 0 else -1)


def as_run(position: Index) -> Run | None:
    """A position that moves in even steps from a start that no tensor decides."""
    steps, start = linear_form(position)
    if not steps:
        return Run(start)
    loop, step = sole_loop(position) or (None, None)
    return Run(start, step, loop) if isinstance(step, int) else None


def sole_loop(position: Index) -> tuple[Loop, Index] | None:
    """The loop and its step, which may be symbolic, if nothing else moves a position."""
    match list(linear_form(position)[0].items()):
        case [(Loop() as loop, step)]:
            return loop, step
    return None


class Layout(tuple[Axis, ...]):
    """The length of each axis, and the position on it."""

    @staticmethod
    def of(access: Access) -> "Layout":
        """The axes of `access`, of which there is at least one."""
        return Layout(axes_of(access) or [(1, 0)])

    @property
    def shape(self) -> Shape:
        return tuple(size for size, _ in self)

    @property
    def positions(self) -> list[Index]:
        return [position for _, position in self]

    def is_swept(self, axis: int) -> bool:
        """Whether the position goes over the whole axis, in order."""
        size, position = self[axis]
        return (size, position) == (1, 0) or (
            isinstance(position, Loop) and position.extent == size
        )

    def is_separate(self, axis: int) -> bool:
        """Whether no other axis depends on the loops of this one."""
        others = (position for at, position in enumerate(self.positions) if at != axis)
        return loops_in(self[axis][1]).isdisjoint(loops_in(*others))

    def run(self, axis: int) -> Run | None:
        """The slice that the access takes of an axis, if it takes one."""
        return as_run(self[axis][1]) if self.is_separate(axis) else None

    @property
    def is_slice(self) -> bool:
        return all(map(self.run, range(len(self))))

    @property
    def indexed(self) -> list[int]:
        """The axes that are not just carried along."""
        return [at for at in range(len(self)) if not (self.is_swept(at) and self.is_separate(at))]

    @property
    def span(self) -> tuple[int, int]:
        """From the first indexed axis to past the last."""
        indexed = self.indexed or [0]
        return indexed[0], indexed[-1] + 1

    @property
    def element_axis(self) -> int | None:
        """The `axis` of GatherElements and ScatterElements: a loop sweeps each of the others."""
        rest = [
            axis
            for axis, position in enumerate(self.positions)
            if not self.is_swept(axis) or (position != 0 and position in self.positions[:axis])
        ]
        return rest[0] if len(rest) == 1 else None

    def loops(self, start: int = 0, stop: int | None = None) -> list[Loop]:
        """The loops that sweep these axes."""
        return [position for position in self.positions[start:stop] if isinstance(position, Loop)]

    def replaced(self, axis: int, new: Axis) -> "Layout":
        return Layout([*self[:axis], new, *self[axis + 1 :]])

    def merged(self) -> "Layout":
        """The same layout with its indexed axes flattened into one."""
        first, last = self.span
        shape = self.shape[first:last]
        # Unlike `flatten`, this keeps the check of an index into an axis of length one.
        flat = product(shape), total(map(operator.mul, self.positions[first:last], strides(shape)))
        return self if last - first == 1 else Layout([*self[:first], flat, *self[last:]])


def used(loops: Sequence[Loop], *positions: Index) -> list[Loop]:
    """Those of `loops` that the positions depend on, in order."""
    needed = loops_in(*positions)
    return [loop for loop in loops if loop in needed]


def transposition(held: Sequence[Loop], wanted: Sequence[Loop]) -> tuple[list[Loop], list[int]]:
    """The loops of `held` that need an axis, and the permutation that orders them as `wanted`."""
    kept = [loop for loop in held if loop.extent != 1]
    return kept, [kept.index(loop) for loop in wanted if loop in kept]


def side_by_side(indices: Sequence[Index], column: Loop) -> Access | None:
    """One read of all `indices`, by `column`, if they are evenly spaced loads from one tensor."""
    loads = [each for each in indices if isinstance(each, Load)]
    if len(loads) != column.extent or len(loads) < 2:
        return None
    first, step = loads[0], loads[1].offset - loads[0].offset
    spaced = [Load(first.tensor, first.offset + step * k) for k in range(len(loads))]
    is_even = loads == spaced and is_fixed(step)
    return Access(first.tensor, first.offset + step * column) if is_even else None


def place_of_indices(indexed: Sequence[int]) -> int:
    """Where NumPy puts the axes of index arrays: in place if they are adjacent, else first."""
    return indexed[0] if indexed and indexed[-1] - indexed[0] + 1 == len(indexed) else 0


def unchecked(index: Index) -> Index:
    """`index` as it is wherever its bounds checks hold. One that may wrap round is kept."""

    def plain(atom: Atom) -> Index | None:
        return atom.index if isinstance(atom, Coordinate) and not atom.wraps else None

    return substitute(index, plain)
