"""The shapes in which an access can see its tensor, and the kinds of position on an axis."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from regraft.indexing.access import Access, Outside, strides, unflatten
from regraft.indexing.axes import Axis, axes_of
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    Shape,
    atoms,
    linear_form,
    loops_in,
    product,
    total,
)
from regraft.onnx_rewriting.emit.terms import Unwritable


class Run(NamedTuple):
    """The position `start + step * loop`; without a loop, just `start`."""

    start: Index
    step: int = 1
    loop: Loop | None = None

    @property
    def length(self) -> Index:
        return 1 if self.loop is None else self.loop.extent


def as_run(position: Index) -> Run | None:
    """A position that moves in even steps from a start that no tensor decides."""
    steps, start = linear_form(position)
    match list(steps.items()):
        case []:
            return Run(start)
        case [(Loop() as loop, int(step))]:
            return Run(start, step, loop)
    return None


class Layout(tuple[Axis, ...]):
    """The length of each axis, and the position on it."""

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

    @property
    def is_slice(self) -> bool:
        return all(as_run(self[axis][1]) and self.is_separate(axis) for axis in range(len(self)))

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


def layouts_of(access: Access) -> list[Layout]:
    """The layouts of an access in which each of its indices still gets a bounds check."""
    if any(guard.outside is not Outside.FAULT for guard in access.guards):
        raise Unwritable("ONNX cannot skip an index that is out of range")
    shape = access.tensor.shape
    natural = Layout(axes_of(access) or [(1, 0)])
    own = Layout(zip(shape, unflatten(access.offset, shape), strict=True))
    found = dict.fromkeys([natural, natural.merged(), own or natural])
    return [each for each in found if set(access.guards) <= set(atoms(*each.positions))]


def used(loops: Sequence[Loop], *positions: Index) -> list[Loop]:
    """Those of `loops` that the positions depend on, in order."""
    needed = loops_in(*positions)
    return [loop for loop in loops if loop in needed]
