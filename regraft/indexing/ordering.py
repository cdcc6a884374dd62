"""`Sort` and `Group`: the iterations of a loop nest, put in the order of their keys.

The body gives each iteration's key, and the result holds only positions. Sorted values are a
gather by those.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from regraft.indexing.access import extents
from regraft.indexing.integers.algebra import Index, Loop, loops_in, product
from regraft.indexing.operations import Operation
from regraft.indexing.scalars import Scalar, apply, cast, integer, is_inside, number


@dataclass(frozen=True)
class Ordering(Operation):
    """Iterations with equal keys keep their order."""

    @property
    def dtype(self) -> str:
        return "int64"

    @property
    def is_move(self) -> bool:
        return False

    @property
    def is_indexed(self) -> bool:
        return True


@dataclass(frozen=True)
class Sort(Ordering):
    """For each run of the last loop, the counters of its first `kept` iterations in sorted order.

    With fewer than all, it selects the k best. NaN is above infinity, and -0.0 equals 0.0.
    """

    descending: bool = False

    @staticmethod
    def of(loops: Sequence[Loop], body: Scalar, kept: Index, descending: bool = False) -> "Sort":
        """`kept` is at most the extent of the last loop."""
        return Sort((*extents(loops[:-1]), kept), tuple(loops), body, descending)

    @property
    def rows(self) -> tuple[Loop, ...]:
        return self.loops[:-1]

    @property
    def axis(self) -> Loop:
        return self.loops[-1]

    @property
    def kept(self) -> Index:
        return self.shape[-1]

    def __str__(self) -> str:
        name = "largest" if self.descending else "smallest"
        return f"{name}({self.kept}, {self.body} along {self.axis}){self._format_loops()}"


@dataclass(frozen=True)
class Group(Ordering):
    """`count + 1` offsets, and then the numbers of all iterations, in the order of integer keys.

    Group g is `order[offsets[g]:offsets[g + 1]]`. An iteration is in no group if its key is not
    that of one, or if a guard of the body skips it. Those come last, after `offsets[count]`.
    """

    count: Index

    @staticmethod
    def of(loops: Sequence[Loop], body: Scalar, count: Index) -> "Group":
        return Group((count + 1 + product(extents(loops)),), tuple(loops), body, count)

    @property
    def bucket(self) -> Scalar:
        """The group of an iteration as an int64, or `count` if it has none."""
        key, none = cast(self.body, "int64"), integer(self.count)
        conditions: list[Scalar] = [
            apply("less_equal", number(0, "int64"), key),
            apply("less", key, none),
        ]
        if guards := [guard for guard in self.guards if loops_in(guard) <= set(self.loops)]:
            conditions.append(is_inside(guards))
        for condition in conditions:
            key = apply("where", condition, key, none)
        return key

    def __str__(self) -> str:
        return f"group({self.body}{self._format_loops()}, {self.count})"
