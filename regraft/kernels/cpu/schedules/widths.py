"""How many lanes a loop runs in."""

from regraft.indexing.access import Access
from regraft.indexing.fusion.cost import lanes_of_reduction
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.nests import likely_length
from regraft.indexing.scalars import Fold, Reduce, Scalar, folds_in, nodes
from regraft.kernels.arithmetic import working_type
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.elements import Element

INDEPENDENT = 4
"""A reduction keeps this many vectors going, since each addition waits for the one before."""
_LIGHT_ITEM = 3
"""A read, or a read and its weight."""


def width_for(machine: Machine, loop: Loop, body: Scalar) -> int:
    """How many lanes suit `body` along `loop`."""
    folds = [each for each in folds_in(body) if loop in each.free_loops]
    if not any(lanes_of_reduction(each, loop) == loop for each in folds):
        return fitted(machine, loop, _narrowness(loop, body, machine))
    # Each pass takes a piece of every row, and memory delivers long pieces faster.
    most = most_totals(machine, *folds) if len(folds) == 1 else INDEPENDENT
    is_whole = isinstance(loop.extent, int) and loop.extent % (most * machine.lanes) == 0
    return fitted(machine, loop, most if is_whole else INDEPENDENT)


def most_totals(machine: Machine, fold: Reduce | Fold) -> int:
    """How many vectors of totals leave enough registers for computing the items."""
    items = fold.items if isinstance(fold, Fold) else [fold.body]
    is_light = sum(each.size for each in items) <= _LIGHT_ITEM
    return min(machine.registers // (2 if is_light else 4), 2 * INDEPENDENT)


def _narrowness(loop: Loop, body: Scalar, machine: Machine) -> int:
    """How many elements fit in the lane of a float32, if `body` has only small integers."""
    steps = [each for each in nodes(body) if loop in each.free_loops]
    reads = (each for each in steps if isinstance(each, Access))
    if not steps or any(x.guards or not is_regular(x, loop, machine.vector_bytes) for x in reads):
        return 1
    types = (Element(working_type(each.dtype)) for each in steps)
    return max(4 // max(each.size for each in types), 1)


def fitted(machine: Machine, loop: Loop, vectors: int = 1) -> int:
    """The lanes of so many `vectors`, or fewer if half of them would cover `loop`."""
    width = machine.lanes * vectors
    while width > 1 and width // 2 >= likely_length(loop.extent):
        width //= 2
    return width
