"""Asking for the rows of a table before they are needed.

Any address may be prefetched, so the indices are neither wrapped nor checked.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from regraft.indexing.access import Access, Coordinate, Load, Tensor
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    atoms,
    linear_form,
    product,
    stride_of,
    substitute,
)
from regraft.indexing.integers.nonlinear import minimum
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.loops import quotient
from regraft.kernels.cpu.machine import LINE, Machine
from regraft.kernels.cpu.support import prefetch
from regraft.kernels.elements import Element

# The first-level cache can wait for only so much at once.
_BYTES_AHEAD = 6 << 10
_FEWEST_AHEAD, _MOST_AHEAD = 16, 32


def may_miss(tensor: Tensor, machine: Machine) -> bool:
    """Whether `tensor` may be too large to stay in the cache."""
    size = product(tensor.shape) * Element(tensor.dtype).size
    return not isinstance(size, int) or size > machine.cache


def indexed_reads(nest: Operation) -> int:
    return sum(any(isinstance(x, Load) for x in atoms(read.offset)) for read in nest.reads)


def prefetch_later_row(
    code: Code, scope: Scope, access: Access, lanes: int, machine: Machine, streams: int
) -> None:
    """Prefetch the `lanes` elements that `access` will read some indices from now.

    Index tensors are mostly read in order, whatever the loops are. The body makes
    `streams` such reads, which share the cache.
    """
    size = lanes * Element(access.dtype).size
    distance = max(min(_BYTES_AHEAD // size, _MOST_AHEAD) // streams, _FEWEST_AHEAD)
    later = substitute(access.offset, partial(_later, distance))
    if later != access.offset and may_miss(access.tensor, machine):
        prefetch_run(code, scope, access.tensor, later, lanes, level=1)


def steps_ahead(code: Code, moved: Expr, machine: Machine) -> Expr:
    """How far to look, if each step moves so many bytes."""
    return code.let("distance", quotient(int64(machine.look_ahead), tirx.max(moved, int64(LINE))))


def prefetcher(
    code: Code, scope: Scope, accesses: Sequence[Access], row: Loop
) -> Callable[[Expr], None]:
    """A function that asks for one place along `row` of each access, in the step of `scope`."""
    coordinates = (x for each in accesses for x in atoms(each.offset) if isinstance(x, Coordinate))
    first = scope.given({row: int64(0)})
    unchecked = first.given((each, first.value(each.index)) for each in coordinates)
    starts = [code.let("later", unchecked.value(access.offset)) for access in accesses]

    def ask_for(place: Expr) -> None:
        for access, start in zip(accesses, starts, strict=True):
            offset = start + place * scope.value(stride_of(access.offset, row))
            prefetch(code, tirx.address_of(tirx.BufferLoad(scope.buffers[access.tensor], [offset])))

    return ask_for


def prefetch_run(
    code: Code, scope: Scope, tensor: Tensor, offset: Index, count: int, level: int = 2
) -> None:
    """Prefetch `count` elements from `offset`, which need not be in range."""
    start = code.let("later", scope.value(offset))
    for at in range(0, count, LINE // Element(tensor.dtype).size):
        prefetch(code, tirx.address_of(tirx.BufferLoad(scope.buffers[tensor], [start + at])), level)


def _later(distance: int, atom: Atom) -> Index | None:
    if isinstance(atom, Coordinate):
        later = substitute(atom.index, partial(_later, distance))
        return atom if later == atom.index else later
    if not isinstance(atom, Load):
        return None
    steps = [estimate(stride) for stride in linear_form(atom.offset)[0].values()]
    if not steps or min(steps) < 0:
        return atom
    last = product(atom.tensor.shape) - 1
    return Load(atom.tensor, minimum(atom.offset + distance * min(steps), last))
