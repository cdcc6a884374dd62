"""Asking for the rows of a table before a body needs them."""

from tvm import tirx

from regraft.indexing.access import Access, Coordinate, Load, Tensor
from regraft.indexing.integers.algebra import Atom, Index, linear_form, product, substitute
from regraft.indexing.integers.arithmetic import minimum
from regraft.indexing.nests import estimate
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Code
from regraft.kernels.cpu.machine import LINE, Machine
from regraft.kernels.cpu.support import prefetch
from regraft.kernels.elements import Element

_INDICES_AHEAD = 32


def may_miss(tensor: Tensor, machine: Machine) -> bool:
    """Whether `tensor` may be too large to stay in the cache."""
    size = product(tensor.shape) * Element(tensor.dtype).size
    return not isinstance(size, int) or size > machine.cache


def prefetch_later_row(
    code: Code, scope: Scope, access: Access, lanes: int, machine: Machine
) -> None:
    """Prefetch the `lanes` elements that `access` will read some indices from now.

    Index tensors are mostly read in order, whatever the loops are. Any address may be prefetched,
    so the indices are neither wrapped nor checked.
    """
    later = substitute(access.offset, _later)
    if later != access.offset and may_miss(access.tensor, machine):
        prefetch_run(code, scope, access.tensor, later, lanes, level=1)


def prefetch_run(
    code: Code, scope: Scope, tensor: Tensor, offset: Index, count: int, level: int = 2
) -> None:
    """Prefetch `count` elements from `offset`, which need not be in range."""
    start = code.let("later", scope.value(offset))
    for at in range(0, count, LINE // Element(tensor.dtype).size):
        prefetch(code, tirx.address_of(tirx.BufferLoad(scope.buffers[tensor], [start + at])), level)


def _later(atom: Atom) -> Index | None:
    if isinstance(atom, Coordinate):
        later = substitute(atom.index, _later)
        return atom if later == atom.index else later
    if not isinstance(atom, Load):
        return None
    steps = [estimate(stride) for stride in linear_form(atom.offset)[0].values()]
    if not steps or min(steps) < 0:
        return atom
    last = product(atom.tensor.shape) - 1
    return Load(atom.tensor, minimum(atom.offset + _INDICES_AHEAD * min(steps), last))
