"""32-bit arithmetic for every index that is proved to fit. A GPU emulates 64-bit integers."""

import math

from tvm import DataType

from regraft.indexing.access import Load
from regraft.indexing.integers.algebra import Atom, Index, terms
from regraft.indexing.integers.nonlinear import Binary
from regraft.kernels.addressing import Scope

_UNBOUNDED = 2**63


class NarrowScope(Scope):
    """Computes each index in 32 bits where that is enough.

    An offset's width assumes coordinates in range, so it means nothing unless its guards hold.
    The guards themselves look at an index at its full width.
    """

    def width(self, index: Index) -> str:
        return width(index)


def width(index: Index) -> str:
    is_int32 = isinstance(index, Load) and index.tensor.dtype == "int32"
    return "int32" if is_int32 or _magnitude(index) < 2**31 else "int64"


def _magnitude(index: Index) -> int:
    """How far from zero `index`, or any partial result on the way to it, can be."""
    return sum(
        abs(number) * math.prod(max(_atom_magnitude(atom), 1) for atom in monomial)
        for monomial, number in terms(index)
    )


def _atom_magnitude(atom: Atom) -> int:
    if isinstance(atom, Load):
        bits = int(DataType(atom.tensor.dtype).bits)
        return int(2 ** (bits if atom.tensor.dtype.startswith("u") else bits - 1))
    below = min(map(_magnitude, atom.lower_bounds()), default=_UNBOUNDED)
    above = min(map(_magnitude, atom.upper_bounds()), default=_UNBOUNDED)
    by_parts = max(map(_magnitude, atom.parts)) if isinstance(atom, Binary) else _UNBOUNDED
    return min(max(below, above), by_parts)
