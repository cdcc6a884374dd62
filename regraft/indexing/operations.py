"""`Gather` and `Scatter`: a loop nest that computes a scalar body, and where it puts the values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Outside,
    Result,
    Tensor,
    extents,
    flatten,
    is_stored,
    operands_for,
)
from regraft.indexing.caching import shared
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    Shape,
    Symbol,
    atoms,
    product,
    substitute,
)
from regraft.indexing.scalars import Apply, Reduction, Scalar, accesses_in, folds_in, map_accesses

__all__ = ["Gather", "Operation", "Reduction", "Scatter", "as_scatter"]


@dataclass(frozen=True)
class Operation:
    """A nest of `loops`, outermost first, that produces a tensor of `shape`."""

    shape: Shape
    loops: tuple[Loop, ...]
    body: Scalar

    @property
    def dtype(self) -> str:
        return self.body.dtype

    @cached_property
    def is_move(self) -> bool:
        """Whether the body is one element of a tensor, and so computes nothing."""
        return isinstance(self.body, Access) and is_stored(self.body.tensor)

    @property
    def source(self) -> Access:
        """What a move reads. Every operation is a move until the rules of fusion run."""
        assert isinstance(self.body, Access), f"{self} is not a move"
        return self.body

    @cached_property
    def reads(self) -> tuple[Access, ...]:
        """The leaves of the body, those in memory first."""
        return tuple(sorted(accesses_in(self.body), key=lambda each: not is_stored(each.tensor)))

    @property
    def accesses(self) -> tuple[Access, ...]:
        """What each iteration touches, the indexed tensor first."""
        return self.reads

    def map_accesses(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, body=map_accesses(self.body, change))

    @cached_property
    def is_indexed(self) -> bool:
        """False for dense work, which goes through its tensors in an order that is known now."""
        can_fault = any(guard.outside is not Outside.SKIP for guard in self.guards)
        return isinstance(self, Scatter) or can_fault or bool(self.index_tensors)

    @property
    def iterations(self) -> Index:
        return product(extents(self.loops))

    @property
    def steps(self) -> Index:
        """At most how often the innermost loop of the body runs."""
        return self.iterations * product(
            x.extent for each in folds_in(self.body) for x in each.loops
        )

    @cached_property
    def indices(self) -> list[Index]:
        return [index for access in self.accesses for index in access.indices]

    @cached_property
    def guards(self) -> tuple[Coordinate, ...]:
        return tuple(dict.fromkeys(guard for access in self.accesses for guard in access.guards))

    @cached_property
    def index_tensors(self) -> tuple[Tensor, ...]:
        guards_first = atoms(*self.guards, *self.indices)
        return tuple(dict.fromkeys(at.tensor for at in guards_first if isinstance(at, Load)))

    @cached_property
    def read_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that the loop nest reads: values, then indices."""
        values = [each.tensor for each in self.reads if is_stored(each.tensor)]
        return tuple(dict.fromkeys([*values, *self.index_tensors]))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The operation's arguments, each once."""
        return self.read_tensors

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(x for x in atoms(*self._expressions) if isinstance(x, Symbol)))

    @cached_property
    def has_signed_symbol(self) -> bool:
        return any(getattr(each, "has_signed_symbol", False) for each in self._expressions)

    @property
    def _expressions(self) -> list[Index]:
        """Every size and index."""
        sizes = [size for tensor in self.tensors for size in tensor.shape]
        loops = [*self.loops, *(loop for each in folds_in(self.body) for loop in each.loops)]
        return [*sizes, *self.shape, *extents(loops), *self.indices]

    def substituted(self, change: Callable[[Atom], Index | None]) -> Self:
        return self.map_accesses(lambda access: access.substituted(change))

    def reindexed(self, loops: Sequence[Loop], old: Mapping[Loop, Index]) -> Self:
        """The same work under other `loops`; `old` gives each present loop in terms of them."""
        moved = self.map_accesses(lambda access: access.at_iteration(old))
        return replace(moved, loops=tuple(loops))

    def with_tensors(self, new: Mapping[Tensor, Tensor]) -> Self:
        def retarget(access: Access) -> Access:
            moved = access.substituted(partial(_reloaded, new)) if self.index_tensors else access
            return Access(new.get(access.tensor, access.tensor), moved.offset, moved.guards)

        return self.map_accesses(retarget)

    def on(self, arguments: Sequence[Tensor]) -> Self:
        """This operation on other tensors, given in the order of `tensors`."""
        new = self.with_tensors(dict(zip(self.tensors, arguments, strict=True)))
        if new.tensors == (*arguments,) and _types(arguments) == _types(self.tensors):
            vars(new)["abstract"] = self.abstract  # Only saves time.
        return new

    @cached_property
    def abstract(self) -> Self:
        """This operation on `Operand`s, which say nothing of any graph."""
        return _first_like(self.with_tensors(operands_for(self.tensors)))  # type: ignore[return-value]

    def _format_loops(self) -> str:
        ranges = ", ".join(f"{loop} < {loop.extent}" for loop in self.loops)
        return f" for {ranges}" if ranges else ""


def _reloaded(new: Mapping[Tensor, Tensor], atom: Atom) -> Index | None:
    if isinstance(atom, Load) and atom.tensor in new:
        return Load(new[atom.tensor], substitute(atom.offset, partial(_reloaded, new)), atom.below)
    return None


def _types(tensors: Sequence[Tensor]) -> list[tuple[Shape, str]]:
    return [(each.shape, each.dtype) for each in tensors]


@shared
def _first_like(operation: Operation) -> Operation:
    """Equal operations as one object, which keeps what was worked out about it."""
    return operation


@dataclass(frozen=True)
class Gather(Operation):
    """Each iteration computes the next element of the result."""

    @cached_property
    def is_view(self) -> bool:
        """Whether this only slices, reorders or repeats: no index is read, and none can miss."""
        return self.is_move and not self.index_tensors and not self.guards

    def __str__(self) -> str:
        return f"{self.body}{self._format_loops()}"


@dataclass(frozen=True)
class Gathers(Gather):
    """Each iteration computes the next element of several results. The body is a tuple of those."""

    @staticmethod
    def of(shape: Shape, loops: tuple[Loop, ...], bodies: Sequence[Scalar]) -> "Gathers":
        return Gathers(shape, loops, Apply("tuple", tuple(bodies), bodies[0].dtype))


@dataclass(frozen=True)
class Scatter(Operation):
    """The result starts as `base`; each iteration, in order, combines `body` into `target`.

    `base` has the result's shape, or is one element to fill it with. With no base, what is not
    written is undefined. `distinct` promises that no two iterations write the same element.
    """

    target: Access
    base: Tensor | None
    reduction: Reduction = "update"
    distinct: bool = False

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (self.target, *self.reads)

    def map_accesses(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, target=change(self.target), body=map_accesses(self.body, change))

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The operation's arguments, each once, the base first."""
        base = [] if self.base is None else [self.base]
        return tuple(dict.fromkeys([*base, *self.read_tensors]))

    def with_tensors(self, new: Mapping[Tensor, Tensor]) -> Self:
        base = None if self.base is None else new.get(self.base, self.base)
        return replace(super().with_tensors(new), base=base)

    @property
    def copies_base(self) -> bool:
        """Whether the result starts as a copy of the base, which writing in place would save."""
        if self.base is None:
            return False
        return self.base.shape == self.shape or product(self.base.shape) != 1

    @property
    def fills(self) -> bool:
        return self.base is not None and not self.copies_base

    def __str__(self) -> str:
        assign = "=" if self.reduction == "update" else f"{self.reduction}="
        return f"{self.target} {assign} {self.body}{self._format_loops()}"


def stores_of(operation: Operation) -> list[tuple[Access, Scalar]]:
    """Where each iteration writes, and what."""
    target = as_scatter(operation).target
    if not isinstance(operation, Gathers):
        return [(target, operation.body)]
    bodies = operation.body.operands
    results = (Result(operation.shape, body.dtype, at) for at, body in enumerate(bodies))
    return [(Access(x, target.offset), body) for x, body in zip(results, bodies, strict=True)]


def as_scatter(operation: Operation) -> Scatter:
    """A gather is a scatter that writes each element of its result in turn."""
    if isinstance(operation, Scatter):
        return operation
    shape, loops = operation.shape, operation.loops
    target = Access(Result(shape, operation.dtype), flatten(loops, extents(loops)))
    return Scatter(shape, loops, operation.body, target, base=None, distinct=True)
