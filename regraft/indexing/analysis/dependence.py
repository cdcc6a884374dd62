"""Which iterations of a loop nest can touch the same element."""

from regraft.indexing.access import Access, Coordinate
from regraft.indexing.caching import shared
from regraft.indexing.integers.algebra import (
    Atom,
    Index,
    Loop,
    atoms,
    from_terms,
    is_fixed,
    linear_form,
    loops_in,
    product,
    terms,
    total,
)
from regraft.indexing.integers.nonlinear import Quotient, Remainder, exact_quotient
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.operations import Operation, Scatter


def index_loops(operation: Operation) -> tuple[Loop, ...]:
    """The loops that an index, a guard or a division depends on, in order.

    The others are windows: they only step every address by a fixed stride.
    """
    computed = [atom for atom in atoms(*operation.indices) if not isinstance(atom, Loop)]
    products = [
        part
        for index in operation.indices
        for part in linear_form(index)[0]
        if not isinstance(part, Atom)
    ]
    used = loops_in(*computed, *products)
    return tuple(loop for loop in operation.loops if loop in used)


def colliding_loops(scatter: Scatter) -> tuple[Loop, ...]:
    """The loops along which one element may be written twice, in order.

    These must keep their order. Any other loop can be moved anywhere, or run in parallel.
    """
    if scatter.distinct:
        return ()
    told_apart = _determined_loops(scatter.target)
    return tuple(loop for loop in scatter.loops if loop not in told_apart)


def is_injective(access: Access, loops: tuple[Loop, ...]) -> bool:
    """Whether every iteration of `loops` has an element of its own."""
    return all(loop in _determined_loops(access) or at_most(loop.extent, 1) for loop in loops)


def is_bijective(access: Access, loops: tuple[Loop, ...]) -> bool:
    """Whether `loops` touch every element of the tensor, once."""
    count = product(loop.extent for loop in loops)
    is_whole = count == product(access.tensor.shape) and not access.guards
    return is_whole and is_injective(access, loops)


def shows_base(scatter: Scatter) -> bool:
    """Whether the result may depend on the base."""
    is_covered = scatter.reduction == "update" and is_bijective(scatter.target, scatter.loops)
    return scatter.base is not None and not is_covered


def _determined_loops(access: Access) -> frozenset[Loop]:
    """The loops whose counters can be told from the offset alone."""
    return _loops_told_by_offset(access.offset, product(access.tensor.shape))


@shared
def _loops_told_by_offset(offset: Index, size: Index) -> frozenset[Loop]:
    digits = _digits(offset, size)
    return frozenset(loop for digit in digits for loop in _loops_told_by(digit, digits))


def _loops_told_by(digit: Index, others: list[Index]) -> list[Loop]:
    if isinstance(digit, Loop):
        return [digit]
    if isinstance(digit, Quotient) and Remainder(digit.left, digit.right) in others:
        return _loops_told_by(digit.left, others)
    if not isinstance(digit, Coordinate):
        return []
    # A window whose start is read at run time: start + i.
    moving = from_terms(term for term in terms(digit.index) if loops_in(*term[0]))
    parts = _digits(moving, 1)
    if not all(isinstance(part, Loop) for part in parts):
        return []
    # Once wrapped, two indices meet if they are a whole axis apart.
    span = _total_span(linear_form(moving)[0])
    if digit.wraps and (span is None or not at_most(span, digit.size - 1)):
        return []
    return [part for part in parts if isinstance(part, Loop)]


def _digits(offset: Index, size: Index) -> list[Index]:
    """The parts of `offset` that it determines, as a number determines its digits.

    A part is determined when its stride is longer than all the remaining parts span.
    """
    remaining = linear_form(offset)[0]
    digits = []
    while found := [part for part in remaining if _outweighs_rest(part, remaining, size)]:
        digits.append(found[0])
        del remaining[found[0]]
    return digits


def _outweighs_rest(part: Index, strides: dict[Index, Index], size: Index) -> bool:
    stride = magnitude(strides[part])
    span = _total_span({other: step for other, step in strides.items() if other != part})
    if stride is None or span is None:
        return False
    return at_most(span + 1, stride) or (span == 0 and _is_zero_only_if_empty(stride, size))


def _is_zero_only_if_empty(stride: Index, size: Index) -> bool:
    monomial, *others = (monomial for monomial, _ in terms(stride))
    symbolic = stride if others else product(monomial)
    return exact_quotient(size, symbolic) is not None


def _total_span(strides: dict[Index, Index]) -> Index | None:
    spans = [(_span(part), magnitude(stride)) for part, stride in strides.items()]
    known = [span * stride for span, stride in spans if span is not None and stride is not None]
    return total(known) if len(known) == len(spans) else None


def _span(part: Index) -> Index | None:
    if not isinstance(part, Atom):
        return None
    low = next(filter(is_fixed, part.lower_bounds()), None)
    high = next(filter(is_fixed, part.upper_bounds()), None)
    return None if low is None or high is None else high - low


def magnitude(stride: Index) -> Index | None:
    """The absolute value of `stride`, if its sign is known."""
    if at_most(0, stride):
        return stride
    return -stride if at_most(stride, 0) else None
