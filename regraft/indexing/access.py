"""One tensor as a loop nest sees it: which element each iteration touches, and when it may."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Protocol

from regraft.indexing.caching import hashed_once, shared
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    Shape,
    loops_in,
    product,
    substitute,
    total,
)
from regraft.indexing.integers.nonlinear import divide, undo_divisions
from regraft.indexing.integers.overflow import may_overflow
from regraft.indexing.integers.proofs import at_most, is_within


class Tensor(Protocol):
    """Anything hashable with a shape and a dtype. Its elements lie in row-major order."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> str: ...


@dataclass(frozen=True)
class Operand:
    """A tensor known only by its type and its place among an operation's arguments."""

    position: int
    shape: Shape
    dtype: str

    @property
    def name(self) -> str:
        return f"t{self.position}"


def operands_for(tensors: Iterable[Tensor]) -> dict[Tensor, Operand]:
    """An `Operand` for each distinct tensor, in order."""
    return {x: Operand(at, x.shape, x.dtype) for at, x in enumerate(dict.fromkeys(tensors))}


@dataclass(frozen=True)
class Result:
    """A tensor that an operation produces."""

    shape: Shape
    dtype: str
    position: int = 0

    @property
    def name(self) -> str:
        return f"result{self.position or ''}"


@dataclass(frozen=True)
class Number:
    """A tensor that needs no memory, since every element is the number that `name` spells."""

    name: str
    dtype: str

    shape = ()

    @staticmethod
    def of(value: float, dtype: str) -> "Number":
        """As text, -0.0 differs from 0.0, and NaN equals NaN."""
        return Number(repr(float(value) if "float" in dtype else int(value)), dtype)

    @property
    def value(self) -> float:
        return float(self.name) if "float" in self.dtype else int(self.name)


@dataclass(frozen=True)
class Offsets:
    """A tensor that needs no memory, since every element is its own offset."""

    name, shape, dtype = "offsets", (), "int64"


def is_stored(tensor: Tensor) -> bool:
    return not isinstance(tensor, Number | Offsets)


@hashed_once
@dataclass(frozen=True)
class Load(Atom):
    """An element of an integer tensor, as an int64. `offset` is flat, and always in range."""

    tensor: Tensor
    offset: Index
    below: Index | None = None
    """A size in whose range the element is known to lie, as the positions of a grouping do."""

    is_fixed = False

    def lower_bounds(self) -> Iterable[Index]:
        return () if self.below is None else (0,)

    def upper_bounds(self) -> Iterable[Index]:
        return () if self.below is None else (self.below - 1,)

    @property
    def parts(self) -> tuple[Index, ...]:
        return (self.offset,)

    def rebuilt(self, *parts: Index) -> Index:
        return Load(self.tensor, undo_divisions(parts[0]), self.below)

    def __str__(self) -> str:
        return f"{self.tensor.name}.flat[{self.offset}]"


class Outside(Enum):
    """What it means for a coordinate to miss its axis."""

    FAULT = "fault"
    """A mistake: an error or a skip, as the `bounds` option says."""
    SKIP = "skip"
    """Nothing to do, as when no position of a mask is set."""
    PADDING = "padding"
    """A skip below zero, and a mistake past the end."""
    DISORDER = "disorder"
    """A mistake in the offsets of segments. The size is the next offset plus one."""


@hashed_once
@dataclass(frozen=True)
class Coordinate(Atom):
    """A position on an axis of length `size`, which has to be checked before it is used.

    If it `wraps`, a negative `index` counts from the end, once. Coordinates never nest.
    """

    index: Index
    size: Index
    wraps: bool = True
    outside: Outside = Outside.FAULT

    is_fixed = False

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.index, self.size

    def rebuilt(self, *parts: Index) -> Index:
        return checked(parts[0], parts[1], self.wraps, self.outside)

    def lower_bounds(self) -> Iterable[Index]:
        return (0,)

    def upper_bounds(self) -> Iterable[Index]:
        return (self.size - 1,)

    def __str__(self) -> str:
        kind = "wrap" if self.wraps else "check"
        outside = "" if self.outside is Outside.FAULT else f", {self.outside.value}"
        return f"{kind}({self.index}, {self.size}{outside})"


def checked(
    index: Index, size: Index, wraps: bool = True, outside: Outside = Outside.FAULT
) -> Index:
    """`index` as a position on an axis: a `Coordinate`, unless it is proved to be in range."""
    if wraps and at_most(index, -1) and is_within(index + size, size):
        return index + size
    if is_within(index, size):
        return index
    may_be_negative = may_overflow(index) or not at_most(0, index)
    return Coordinate(index, size, wraps and may_be_negative, outside)


@hashed_once
@dataclass(frozen=True)
class Access:
    """The element of `tensor` at a flat `offset`, provided that every guard is in range.

    Otherwise a read gives zero and a write does nothing, or it is an error: see `Outside`.
    Each coordinate in the offset is a guard. A guard stays when its axis is broadcast away.
    """

    tensor: Tensor
    offset: Index
    guards: tuple[Coordinate, ...] = ()

    operands, size, height = (), 1, 0
    """As a leaf of a scalar expression."""

    @staticmethod
    def at(tensor: Tensor, positions: Sequence[Index], shape: Shape | None = None) -> "Access":
        """`tensor[positions]`, or `tensor.reshape(shape)[positions]`."""
        offset = flatten(positions, tensor.shape if shape is None else shape)
        return Access(tensor, offset, coordinates_among(positions))

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.offset, *self.guards

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @cached_property
    def free_loops(self) -> frozenset[Loop]:
        return frozenset(loops_in(*self.indices))

    def at_iteration(self, counters: Mapping[Loop, Index]) -> "Access":
        """This access with other expressions for the counters of some loops."""
        if self.free_loops.isdisjoint(counters):  # Only saves time.
            return self
        used = tuple([(loop, counters[loop]) for loop in self.free_loops if loop in counters])
        return Access(self.tensor, *_at_iteration(self.indices, used))

    def substituted(self, replace: Callable[[Atom], Index | None]) -> "Access":
        return Access(self.tensor, *_substituted(self.indices, replace))

    def __str__(self) -> str:
        if isinstance(self.tensor, Number):
            return self.tensor.name
        if isinstance(self.tensor, Offsets):
            return str(self.offset)
        return f"{self.tensor.name}.flat[{self.offset}]"


_Address = tuple[Index, tuple[Coordinate, ...]]


def _substituted(indices: Sequence[Index], replace: Callable[[Atom], Index | None]) -> _Address:
    offset, *guards = [substitute(index, replace) for index in indices]
    return undo_divisions(offset), coordinates_among(guards)


@shared
def _at_iteration(indices: Shape, counters: tuple[tuple[Loop, Index], ...]) -> _Address:
    new = dict(counters)
    return _substituted(indices, lambda atom: new.get(atom) if type(atom) is Loop else None)


def coordinates_among(positions: Iterable[Index]) -> tuple[Coordinate, ...]:
    return tuple(dict.fromkeys(at for at in positions if isinstance(at, Coordinate)))


def loops_over(shape: Iterable[Index], scope: int | str = 0) -> tuple[Loop, ...]:
    return tuple([_loop(position, extent, scope) for position, extent in enumerate(shape)])


@shared
def _loop(position: int, extent: Index, scope: int | str) -> Loop:
    """Expressions compare much faster if their equal atoms are one object."""
    return Loop(position, extent, scope)


def extents(loops: Iterable[Loop]) -> Shape:
    return tuple(loop.extent for loop in loops)


def strides(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(positions: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of `positions`. An axis of length one has only position zero."""
    return _flatten(tuple(positions), tuple(shape))


@shared
def _flatten(positions: tuple[Index, ...], shape: Shape) -> Index:
    placed = zip(positions, shape, strides(shape), strict=True)
    return total(position * stride for position, size, stride in placed if size != 1)


@shared
def unflatten(offset: Index, shape: Shape) -> tuple[Index, ...]:
    """The position on each axis of an offset that is in range."""
    if 0 in shape:
        return (0,) * len(shape)
    positions: list[Index] = []
    for axis in reversed(range(len(shape))):
        is_outermost = product(shape[:axis]) == 1
        offset, position = (0, offset) if is_outermost else divide(offset, shape[axis])
        positions.append(0 if shape[axis] == 1 else position)
    return tuple(reversed(positions))


def broadcast_positions(positions: Sequence[Index], shape: Shape) -> list[Index]:
    """Where a tensor of `shape` is read when it is broadcast to an array read at `positions`."""
    aligned = positions[len(positions) - len(shape) :]
    return [0 if size == 1 else at for at, size in zip(aligned, shape, strict=True)]
