"""Reading one operation's result through its description, and finding the way back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Tensor,
    broadcast_positions,
    coordinates_among,
    extents,
    flatten,
    loops_over,
    unflatten,
)
from regraft.indexing.caching import cached_on_first
from regraft.indexing.integers.algebra import Index, Loop, Shape, atoms, linear_form, product
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation


def at_counters(
    access: Access, counters: Mapping[Loop, Index], guards: Sequence[Coordinate] = ()
) -> Access:
    """`access` in the one iteration that `counters` name, provided that `guards` hold too."""
    moved = access.at_iteration(counters)
    return replace(moved, guards=coordinates_among([*guards, *moved.guards]))


def through(access: Access, producer: Gather) -> Access:
    """What `access` reads of the tensor behind `producer`, whose result it reads."""
    positions = unflatten(access.offset, extents(producer.loops))
    counters = dict(zip(producer.loops, positions, strict=True))
    return at_counters(producer.source, counters, access.guards)


def whole(tensor: Tensor) -> Gather:
    """Every element of `tensor`, in order."""
    loops = loops_over([product(tensor.shape)])
    return Gather(tensor.shape, loops, Access(tensor, loops[0]))


@cached_on_first
def is_in_order(gather: Operation) -> bool:
    """Whether `gather` reads all of its source in order, as a reshape does."""
    source = gather.source
    is_straight = source.offset == flatten(gather.loops, extents(gather.loops))
    return is_straight and not source.guards and gather.iterations == product(source.tensor.shape)


def broadcasts_to(shape: Shape, larger: Shape) -> bool:
    """Whether each size is provably one or that of `larger`."""
    pairs = zip(reversed(shape), reversed(larger), strict=False)
    return len(shape) <= len(larger) and all(size in (1, wanted) for size, wanted in pairs)


def operand_access(access: Access, operand: Tensor) -> Access | None:
    """The element of an elementwise operator's `operand` behind an access to its result."""
    shape = access.tensor.shape
    if operand.shape == shape:
        return replace(access, tensor=operand)
    if not broadcasts_to(operand.shape, shape):
        return None
    positions = broadcast_positions(unflatten(access.offset, shape), operand.shape)
    return Access(operand, flatten(positions, operand.shape), access.guards)


@dataclass(frozen=True)
class Inverse:
    """Which iteration touches each element, for a nest that touches every element once."""

    order: tuple[Loop, ...]
    """The loops, by falling stride."""
    backwards: frozenset[Loop]

    @staticmethod
    def of(access: Access, loops: Sequence[Loop]) -> "Inverse | None":
        strides, _ = linear_form(access.offset)
        steps = {loop: estimate(strides.get(loop, 0)) for loop in loops}
        order = tuple(sorted(loops, key=lambda loop: -abs(steps[loop])))
        inverse = Inverse(order, frozenset(loop for loop in loops if steps[loop] < 0))
        digits = [inverse._turned(loop, loop) for loop in order]
        is_whole = product(extents(loops)) == product(access.tensor.shape) and not access.guards
        return inverse if is_whole and flatten(digits, extents(order)) == access.offset else None

    def counters(self, offset: Index) -> dict[Loop, Index]:
        digits = unflatten(offset, extents(self.order))
        return {loop: self._turned(loop, at) for loop, at in zip(self.order, digits, strict=True)}

    def carry(self, access: Access, to: Access) -> Access:
        """Where `to` is in the iteration that touches the element of `access`."""
        return at_counters(to, self.counters(access.offset), access.guards)

    def _turned(self, loop: Loop, position: Index) -> Index:
        return loop.extent - 1 - position if loop in self.backwards else position


def nests_coordinates(operation: Operation) -> bool:
    """Whether an index is read, or checked, at a position that itself needs a check."""
    outer = (atom for atom in atoms(*operation.indices) if isinstance(atom, Load | Coordinate))
    return any(isinstance(inner, Coordinate) for atom in outer for inner in atoms(*atom.parts))
