"""Drawing sizes, shapes, dtypes and axes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from regraft.testing.soundness.graphs.choices import Choices
from regraft.testing.soundness.graphs.terms import Shape

T = TypeVar("T")

FLOATS = ("float32", "float32", "float16", "float64")
INTEGERS = ("int32", "int32", "int64", "int8", "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")
INDICES = ("int64", "int64", "int32")

END = 2**63 - 1
"""What exporters write for the end of an axis."""

_SIZES = (1, 2, 2, 3, 3, 3, 4, 5)
_RANKS = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5)
_LONGEST = 128


@dataclass(frozen=True)
class Hints:
    """The numbers and the dtypes that a rule mentions, near which its edge cases lie."""

    numbers: tuple[float, ...] = ()
    dtypes: tuple[str, ...] = ()


def is_among(dtype: str, dtypes: Sequence[str]) -> bool:
    """Whether `dtype` is of a kind that `dtypes` has: a float, an integer or a boolean."""
    return any(
        kind in dtype and kind in each for kind in ("float", "int", "bool") for each in dtypes
    )


class Draws:
    """The choices at one `place` in a graph."""

    def __init__(self, choices: Choices, hints: Hints, place: str = "") -> None:
        self.choices, self.hints, self.place = choices, hints, place

    def within(self, label: object) -> "Draws":
        return Draws(self.choices, self.hints, f"{self.place}/{label}")

    def pick(self, label: str, options: Sequence[T]) -> T:
        return self.choices.pick(f"{self.place}:{label}", options)

    def vary(self, label: str, options: Sequence[T]) -> T:
        return self.choices.vary(f"{self.place}:{label}", options)

    def sometimes(self, label: str, one_in: int) -> bool:
        return self.choices.sometimes(f"{self.place}:{label}", one_in)

    def or_none(self, draw: Callable[[], T]) -> T | None:
        """An attribute that is sometimes left out."""
        return None if self.pick("left out", [False] * 6 + [True]) else draw()

    def style(self, label: str, shortcuts: Sequence[str]) -> str:
        """A common special case, or "any". A proof takes "any", which covers the others."""
        return "any" if self.choices.bound else self.pick(label, shortcuts)

    def dtype(self, among: Sequence[str] = DTYPES, wanted: str | None = None) -> str:
        """`wanted`, or else the dtype of most of the graph, if it is of a kind in `among`."""
        usual = ["float32"] * 6 + [*DTYPES, *self.hints.dtypes * 3]
        for dtype in (wanted, self.choices.vary("dtype", usual)):
            if dtype and is_among(dtype, among):
                return dtype
        return self.vary("dtype", among)

    def size(self, label: str = "size", least: int = 0) -> int:
        if bound := self.choices.bound:
            return self.pick(label, [*range(max(least, 1), bound.size + 1), *[0] * (not least)])
        mentioned = [int(each) for each in self.hints.numbers if 1 < each <= _LONGEST]
        options = {
            "small": _SIZES,
            "equal": (self.choices.pick("equal size", (1, 2, 2, 3, 3, 4)),),
            "empty": (1, 2, 3, 0),
            "large": (1, 2, 4, 6, 8, 9, *(n + step for n in mentioned for step in (0, 0, 1, n))),
        }[self.choices.pick("sizes", ["small"] * 6 + ["equal", "equal", "empty", "large"])]
        return self.pick(label, [size for size in options if size >= least] or [least])

    def rank(self, least: int = 0, most: int = 5, label: str = "rank") -> int:
        if bound := self.choices.bound:
            return self.pick(label, range(least, max(min(most, bound.rank), least) + 1))
        usual = [self.choices.pick("rank", _RANKS)] * 16
        return self.pick(label, [at for at in (*_RANKS, *usual) if least <= at <= most] or [least])

    def sizes(self, count: int, label: str = "size", least: int = 0) -> Shape:
        return tuple(self.size(f"{label} {at}", least) for at in range(count))

    def shape(self, least: int = 0, most: int = 5, label: str = "") -> Shape:
        return self.sizes(self.rank(least, most, f"{label}rank"), f"{label}size")

    def partner(self, shape: Shape, label: str, scalars: int = 1, may_grow: bool = True) -> Shape:
        """A shape that broadcasts with `shape`. `scalars` is how likely a scalar is."""
        styles = ["scalar"] * scalars + ["same"] * 4 + ["row", "channel", "any", "any", "any"]
        match self.style(f"{label} broadcast", styles):
            case "scalar":
                return ()
            case "same":
                return shape
            case "row":
                return shape[-1:]
            case "channel":
                return shape[1:2] + (1,) * len(shape[2:])
        most = self.choices.bound.rank if self.choices.bound else len(shape) + 1
        rank = self.pick(f"{label} rank", range(max(most * may_grow, len(shape)) + 1))
        sizes = []
        for at, size in enumerate(((1,) * rank + shape)[len(shape) :]):
            if size == 1 and may_grow and self.pick(f"{label} grows {at}", (False, True)):
                sizes.append(self.size(f"{label} size {at}"))
            else:
                sizes.append(self.pick(f"{label} size {at}", (1, size, size)))
        return tuple(sizes)

    def regrouped(self, shape: Shape, label: str = "regrouped") -> Shape:
        """A shape with as many elements. Often most axes stay as they are."""
        if len(shape) > 1 and self.sometimes(f"{label} merges", 3):
            at = self.pick(f"{label} merged", range(len(shape) - 1))
            return (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])
        front = self.vary(f"{label} front", [0, *range(len(shape) + 1)])
        back = len(shape) - self.vary(f"{label} back", [0, *range(len(shape) - front + 1)])
        count, sizes = math.prod(shape[front:back]), []
        most = (
            self.choices.bound.rank if self.choices.bound else min(3, 6 - len(shape) + back - front)
        )
        rank = self.pick(f"{label} rank", range(count != 1, max(most, 1) + 1))
        for at in range(rank - 1):
            divisors = [n for n in range(1, min(count, _LONGEST) + 1) if count % n == 0]
            sizes.append(self.pick(f"{label} size {at}", divisors or (1, 2, 0)))
            count //= sizes[-1] or 1
        return (*shape[:front], *sizes, *[count] * (rank > 0), *shape[back:])

    def axis(self, rank: int, label: str = "axis") -> int:
        return self._maybe_negative(self.pick(label, range(rank)), rank, label)

    def axes(self, rank: int, label: str = "axes", count: int | None = None) -> tuple[int, ...]:
        """Different axes, in any order."""
        count = self.pick(f"{label} count", [1, *range(1, rank + 1)]) if count is None else count
        left = list(range(rank))
        axes = []
        for at in range(count):
            axes.append(self.pick(f"{label} {at}", tuple(left)))
            left.remove(axes[-1])
        return tuple(self._maybe_negative(axis, rank, label) for axis in axes)

    def _maybe_negative(self, axis: int, rank: int, label: str) -> int:
        return axis - rank if self.sometimes(f"{label} from the end", 3) else axis

    def permutation(self, rank: int) -> tuple[int, ...]:
        """Often it transposes matrices, with or without reordering their batch."""
        style = self.style("permutation", ["any", "any", "any", "matrices", "batch"])
        if style == "any" or rank < 2:
            return tuple(axis % rank for axis in self.axes(rank, "permutation", rank))
        batch = (
            range(rank - 2) if style == "matrices" else self.within("batch").permutation(rank - 2)
        )
        return (*batch, rank - 1, rank - 2)

    def step(self, label: str) -> int:
        return self.pick(label, (1, 1, 1, 1, 1, 2, -1, -1, -2))

    def start(self, size: int, step: int, label: str) -> int:
        """Where a slice starts: anywhere from before the axis to behind it."""
        usual = [0, 0, 1, size // 2] if step > 0 else [-1, size - 1]
        return self.pick(label, [*usual * (size + 1), *range(-size - 1, size + 2)])

    def stop(self, size: int, step: int, label: str) -> int:
        usual = [size, END, size - 1, size // 2] if step > 0 else [-END, -size - 1, 0]
        return self.pick(label, [*usual * (size + 1), *range(-size - 1, size + 2)])


def resized(shape: Shape, axes: Sequence[int], sizes: Sequence[int]) -> Shape:
    """`shape` with other lengths on some of its axes."""
    changed = list(shape)
    for axis, size in zip(axes, sizes, strict=True):
        changed[axis] = size
    return tuple(changed)


def inserted(shape: Shape, axes: Sequence[int], sizes: Sequence[int]) -> Shape:
    """`shape` with more axes, at these places of the result."""
    rank, old = len(shape) + len(axes), list(shape)
    for axis, size in sorted(zip((axis % rank for axis in axes), sizes, strict=True)):
        old.insert(axis, size)
    return tuple(old)


def removed(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for at, size in enumerate(shape) if not {at, at - len(shape)} & set(axes))
