"""The body of a loop nest: a scalar expression whose leaves are accesses.

Each step rounds to its own type, as it would in a kernel of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

from regraft.indexing.access import (
    Access,
    Coordinate,
    Number,
    Offsets,
    Operand,
    extents,
    loops_over,
)
from regraft.indexing.caching import hashed_once
from regraft.indexing.integers.algebra import Index, Loop

Reduction = Literal["update", "add", "mul", "min", "max"]

COMPARISONS = ("equal", "less", "less_equal", "isnan")

_nesting: ContextVar[int] = ContextVar("folds that are being built", default=0)


class _Step:
    """An expression that is computed from others."""

    operands: tuple[Scalar, ...]

    @cached_property
    def size(self) -> int:
        """How many nodes it has, if none is shared."""
        return 1 + sum(each.size for each in self.operands)

    @cached_property
    def height(self) -> int:
        """How deeply folds nest in it."""
        return max(each.height for each in self.operands) + isinstance(self, Looping)

    @cached_property
    def free_loops(self) -> frozenset[Loop]:
        """The loops around it that its value depends on."""
        used = frozenset().union(*(each.free_loops for each in self.operands))
        return used.difference(self.loops) if isinstance(self, Looping) else used


@hashed_once
@dataclass(frozen=True)
class Apply(_Step):
    """An elementwise `function`, by its name in `reference.FUNCTIONS`, that gives a `dtype`."""

    function: str
    operands: tuple[Scalar, ...]
    dtype: str

    def on(self, operands: Sequence[Scalar]) -> Self:
        return replace(self, operands=tuple(operands))

    def __str__(self) -> str:
        name = self.dtype if self.function == "astype" else self.function
        return f"{name}({', '.join(map(str, self.operands))})"


class Looping(_Step):
    """An expression with loops of its own.

    Their scope is its height. So they differ from all loops around it, and equal expressions
    compare equal wherever they stand.
    """

    loops: tuple[Loop, ...]

    @cached_property
    def indices(self) -> list[Index]:
        inside = (access for each in self.operands for access in accesses_in(each))
        return [index for access in inside for index in access.indices]

    @property
    def scope(self) -> int:
        scope = self.loops[0].scope
        assert isinstance(scope, int)
        return scope

    def on(self, operands: Sequence[Scalar]) -> Self:
        raise NotImplementedError

    def reindexed(self, loops: Sequence[Loop], old: Mapping[Loop, Index]) -> Self:
        """The same over other `loops`; `old` gives each present loop in terms of them."""
        moved: Any = self.on([at_iteration(each, old) for each in self.operands])
        return replace(moved, loops=tuple(loops))  # type: ignore[no-any-return]

    def in_scope(self, scope: int) -> Self:
        loops = loops_over(extents(self.loops), scope)
        if loops == self.loops:
            return self
        return self.reindexed(loops, dict(zip(self.loops, loops, strict=True)))


@hashed_once
@dataclass(frozen=True)
class Reduce(Looping):
    """`body`, combined over all iterations of `loops` in any order: the commonest kind of fold."""

    reduction: Reduction
    loops: tuple[Loop, ...]
    body: Scalar

    @property
    def operands(self) -> tuple[Scalar, ...]:  # type: ignore[override]
        return (self.body,)

    @property
    def dtype(self) -> str:
        return self.body.dtype

    def on(self, operands: Sequence[Scalar]) -> Self:
        return replace(self, body=operands[0])

    def __str__(self) -> str:
        ranges = ", ".join(f"{loop} < {loop.extent}" for loop in self.loops)
        return f"{self.reduction}({self.body} for {ranges})"


@hashed_once
@dataclass(frozen=True)
class Combiner:
    """A function from a tuple of state and a tuple of items to the next state.

    Its `steps` read only numbers and `arguments`. If it `may_reorder`, it is associative, its items
    have the types of its state, and a fold by it starts from its identity.
    """

    name: str
    arguments: tuple[Access, ...]
    steps: tuple[Scalar, ...]
    may_reorder: bool

    @staticmethod
    def of(
        name: str, dtypes: Sequence[str], step: Callable[..., Sequence[Scalar]], may_reorder: bool
    ) -> Combiner:
        """`step` is given a scalar for each of `dtypes`: first the state, and then the items."""
        arguments = tuple(Access(Operand(at, (), dtype), 0) for at, dtype in enumerate(dtypes))
        return Combiner(name, arguments, tuple(step(*arguments)), may_reorder)


@hashed_once
@dataclass(frozen=True)
class Fold(Looping):
    """One `field` of a state that starts as `initial`, and takes in the `items` of each iteration.

    It has one loop. `bounds`, if there are any, are two int64s that may be loaded: only iterations
    from the first and before the second are taken. The loop never leaves its own extent, and the
    guards of the items are checked over all of that.

    If it may be reordered and has no bounds, its combiner has to commute too.
    """

    combiner: Combiner
    loops: tuple[Loop, ...]
    initial: tuple[Scalar, ...]
    items: tuple[Scalar, ...]
    bounds: tuple[Scalar, ...] = ()
    field: int = 0

    @cached_property
    def operands(self) -> tuple[Scalar, ...]:  # type: ignore[override]
        return (*self.initial, *self.items, *self.bounds)

    @property
    def dtype(self) -> str:
        return self.initial[self.field].dtype

    @property
    def loop(self) -> Loop:
        return self.loops[0]

    @cached_property
    def fields(self) -> tuple[Fold, ...]:
        """This fold for each part of the state. One loop computes them all."""
        return tuple(replace(self, field=at) for at in range(len(self.initial)))

    def on(self, operands: Sequence[Scalar]) -> Self:
        first, last = len(self.initial), len(self.initial) + len(self.items)
        initial, items, bounds = map(
            tuple, (operands[:first], operands[first:last], operands[last:])
        )
        return replace(self, initial=initial, items=items, bounds=bounds)

    def __str__(self) -> str:
        items, initial = (", ".join(map(str, each)) for each in (self.items, self.initial))
        begin, end = self.bounds or (0, self.loop.extent)
        text = f"{self.combiner.name}({items} for {begin} <= {self.loop} < {end}, from {initial})"
        return f"{text}[{self.field}]" if len(self.initial) > 1 else text


Scalar: TypeAlias = Access | Apply | Reduce | Fold


def nodes(root: Scalar) -> Iterator[Scalar]:
    """Each distinct part of `root`, operands before their users."""
    return iter(_with_nodes({}, root))


def _with_nodes(found: dict[Scalar, None], node: Scalar) -> dict[Scalar, None]:
    for operand in node.operands:
        if operand not in found:
            _with_nodes(found, operand)
    found[node] = None
    return found


def accesses_in(root: Scalar) -> list[Access]:
    return [node for node in nodes(root) if isinstance(node, Access)]


def folds_in(root: Scalar) -> list[Reduce | Fold]:
    return [node for node in nodes(root) if isinstance(node, Reduce | Fold)] if root.height else []


def transformed(root: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    """`root` with `change` applied to each part, after that part's operands."""
    new: dict[Scalar, Scalar] = {}
    for node in nodes(root):
        operands = tuple([new[operand] for operand in node.operands])
        is_same = isinstance(node, Access) or operands == node.operands
        new[node] = change(node if is_same else node.on(operands))  # type: ignore[union-attr]
    return new[root]


def map_accesses(root: Scalar, change: Callable[[Access], Scalar]) -> Scalar:
    return transformed(root, lambda node: change(node) if isinstance(node, Access) else node)


def map_folds(root: Scalar, change: Callable[[Reduce | Fold], Scalar]) -> Scalar:
    if not root.height:  # Only saves time.
        return root
    return transformed(root, lambda x: change(x) if isinstance(x, Reduce | Fold) else x)


def at_iteration(root: Scalar, counters: Mapping[Loop, Index]) -> Scalar:
    return map_accesses(root, lambda access: access.at_iteration(counters))


def apply(function: str, *operands: Scalar) -> Apply:
    return Apply(function, operands, "bool" if function in COMPARISONS else operands[-1].dtype)


def cast(x: Scalar, dtype: str) -> Scalar:
    return x if x.dtype == dtype else Apply("astype", (x,), dtype)


def number(value: float, dtype: str) -> Access:
    return Access(Number.of(value, dtype), 0)


def integer(index: Index) -> Access:
    """The value of `index`, as an int64."""
    return Access(Offsets(), index)


def is_inside(guards: Sequence[Coordinate]) -> Access:
    """Whether all of `guards` are in range."""
    return Access(Number.of(True, "bool"), 0, tuple(guards))


def reduced(
    reduction: Reduction, sizes: Sequence[Index], body: Callable[[Sequence[Loop]], Scalar]
) -> Scalar:
    """The reduction of `body`, which is given the counters of new loops of these `sizes`."""
    with _new_loops(sizes) as loops:
        node = Reduce(reduction, loops, body(loops))
    return node.in_scope(node.height) if sizes else node.body


def folded(
    combiner: Combiner,
    initial: Sequence[Scalar],
    size: Index,
    items: Callable[[Loop], Sequence[Scalar]],
    bounds: Sequence[Index] = (),
) -> tuple[Fold, ...]:
    """The final state of a fold of `items`, which is given the counter of a new loop."""
    with _new_loops([size]) as loops:
        node = Fold(combiner, loops, (*initial,), (*items(*loops),), (*map(integer, bounds),))
    return node.in_scope(node.height).fields


@contextmanager
def _new_loops(sizes: Sequence[Index]) -> Iterator[tuple[Loop, ...]]:
    """Loops for a fold whose height is not known yet, which differ from those of any around it."""
    token = _nesting.set(_nesting.get() + 1)
    try:
        yield loops_over(sizes, f"new{_nesting.get()}_")
    finally:
        _nesting.reset(token)
