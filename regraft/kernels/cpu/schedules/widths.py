"""How many lanes a loop runs in."""

from regraft.indexing.access import Access
from regraft.indexing.fusion.cost import lanes_of_reduction
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.nests import likely_length
from regraft.indexing.scalars import Scalar, folds_in, nodes
from regraft.kernels.arithmetic import working_type
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.elements import Element

INDEPENDENT = 4
"""A reduction keeps this many vectors going, since each addition waits for the one before."""


def width_for(machine: Machine, loop: Loop, body: Scalar) -> int:
    """How many lanes suit `body` along `loop`."""
    folds = [each for each in folds_in(body) if loop in each.free_loops]
    has_totals = any(lanes_of_reduction(each, loop) == loop for each in folds)
    return fitted(machine, loop, INDEPENDENT if has_totals else _narrowness(loop, body, machine))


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
