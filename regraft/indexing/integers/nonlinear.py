"""Floor division, remainder, minimum and maximum of indices, simplified where that is proved."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from regraft.indexing.caching import hashed_once, shared
from regraft.indexing.integers.algebra import (
    UNBOUNDED,
    Atom,
    Index,
    Monomial,
    Polynomial,
    atoms,
    factors,
    from_terms,
    is_fixed,
    linear_form,
    magnitude,
    terms,
    total,
)
from regraft.indexing.integers.overflow import SAFE_MAGNITUDE, may_overflow
from regraft.indexing.integers.proofs import at_most, is_within

# Exporters write "to the end" as the largest int64, and no tensor comes near this size.
BEYOND_ANY_SIZE = 2**62


@hashed_once
@dataclass(frozen=True)
class Binary(Atom):
    left: Index
    right: Index

    @property
    def parts(self) -> tuple[Index, ...]:
        return self.left, self.right


class Quotient(Binary):
    """`left // right`, rounded down, for a positive `right`."""

    def rebuilt(self, *parts: Index) -> Index:
        return divide(*parts)[0]

    def lower_bounds(self) -> Iterable[Index]:
        return self._bounds[0]

    def upper_bounds(self) -> Iterable[Index]:
        return self._bounds[1]

    @cached_property
    def magnitude(self) -> int:
        furthest = magnitude(self.left)
        return furthest // magnitude(self.right) + 1 if furthest < SAFE_MAGNITUDE else UNBOUNDED

    @cached_property
    def _bounds(self) -> tuple[list[Index], list[Index]]:
        if may_overflow(self.left):
            return [], []
        highs = list(self._fixed_highs())
        return ([0], [*highs, self.left]) if at_most(0, self.left) else ([], highs)

    def _fixed_highs(self) -> Iterator[Index]:
        for bound in _upper_bounds(self.left):
            if isinstance(bound, int) and isinstance(self.right, int):
                yield bound // self.right
            elif (count := exact_quotient(bound + 1, self.right)) is not None:
                yield count - 1

    def __str__(self) -> str:
        return f"({_grouped(self.left)} // {_grouped(self.right)})"


class Remainder(Binary):
    """`left % right`, never negative, for a positive `right`."""

    def rebuilt(self, *parts: Index) -> Index:
        return divide(*parts)[1]

    def lower_bounds(self) -> Iterable[Index]:
        return (0,)

    def upper_bounds(self) -> Iterable[Index]:
        return (self.right - 1,)

    def __str__(self) -> str:
        return f"({_grouped(self.left)} % {_grouped(self.right)})"


class Extreme(Binary):
    """One of its two parts."""

    @cached_property
    def magnitude(self) -> int:
        furthest = max(1, *map(magnitude, self.parts))
        return furthest if furthest < SAFE_MAGNITUDE else super().magnitude

    @property
    def _exact_parts(self) -> list[Index]:
        return [part for part in self.parts if not may_overflow(part)]


class Minimum(Extreme):
    def rebuilt(self, *parts: Index) -> Index:
        return minimum(*parts)

    def lower_bounds(self) -> Iterable[Index]:
        lows = [*_lower_bounds(self.left), *_lower_bounds(self.right)]
        return [low for low in lows if all(_is_ordered(low, part) for part in self.parts)]

    def upper_bounds(self) -> Iterable[Index]:
        return self._exact_parts

    def __str__(self) -> str:
        return f"min({self.left}, {self.right})"


class Maximum(Extreme):
    def rebuilt(self, *parts: Index) -> Index:
        return maximum(*parts)

    def lower_bounds(self) -> Iterable[Index]:
        return self._exact_parts

    def upper_bounds(self) -> Iterable[Index]:
        highs = [*_upper_bounds(self.left), *_upper_bounds(self.right)]
        return [high for high in highs if all(_is_ordered(part, high) for part in self.parts)]

    def __str__(self) -> str:
        return f"max({self.left}, {self.right})"


def _grouped(index: Index) -> str:
    return f"({index})" if isinstance(index, Polynomial) else str(index)


def _lower_bounds(index: Index) -> Iterable[Index]:
    return index.lower_bounds() if isinstance(index, Atom) else [index]


def _upper_bounds(index: Index) -> Iterable[Index]:
    """Fixed expressions that `index` never exceeds."""
    if is_fixed(index):
        return [index]
    strides, bound = linear_form(index)
    for part, stride in strides.items():
        if not isinstance(part, Atom):
            return []
        extremes = part.upper_bounds() if at_most(0, stride) else []
        extremes = part.lower_bounds() if at_most(stride, 0) else extremes
        extreme = next(filter(is_fixed, extremes), None)
        if extreme is None:
            return []
        bound = bound + stride * extreme
    return [bound]


def _is_ordered(small: Index, large: Index) -> bool:
    """Whether `small <= large` when both are computed in int64."""
    return at_most(small, large) and not may_overflow(small) and not may_overflow(large)


def minimum(left: Index, right: Index) -> Index:
    if _is_ordered(left, right) or _exceeds_every_size(right, left):
        return left
    if _is_ordered(right, left) or _exceeds_every_size(left, right):
        return right
    return Minimum(*sorted((left, right), key=str))


def maximum(left: Index, right: Index) -> Index:
    if _is_ordered(right, left):
        return left
    if _is_ordered(left, right):
        return right
    return Maximum(*sorted((left, right), key=str))


def _exceeds_every_size(number: Index, other: Index) -> bool:
    is_huge = isinstance(number, int) and BEYOND_ANY_SIZE <= number < UNBOUNDED
    return is_huge and is_fixed(other) and magnitude(other) < SAFE_MAGNITUDE


def if_negative(index: Index, then: Index, otherwise: Index) -> Index:
    """`then if index < 0 else otherwise`."""
    if _is_ordered(0, index):
        return otherwise
    if _is_ordered(index, -1):
        return then
    return otherwise + maximum(minimum(index, 0), -1) * (otherwise - then)


@shared
def divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`divmod(index, divisor)` for a positive divisor."""
    if divisor == 1:
        return index, 0
    if may_overflow(index):
        return Quotient(index, divisor), Remainder(index, divisor)
    if isinstance(index, int) and isinstance(divisor, int):
        return divmod(index, divisor)
    if (simple := divide_simply(index, divisor)) is not None:
        return simple
    quotient, rest = _take_multiples(index, divisor)
    # (4*a + b) // 16 is a // 4 when b < 4, which keeps b out of the division.
    for factor in _common_factors(rest, divisor):
        if (parts := divide_simply(rest, factor)) is not None:
            assert isinstance(divisor, int)
            high, low = divide(parts[0], divisor // factor)
            return quotient + high, low * factor + parts[1]
    return quotient + Quotient(rest, divisor), Remainder(rest, divisor)


@shared
def divide_simply(index: Index, divisor: Index) -> tuple[Index, Index] | None:
    """`divmod(index, divisor)`, if both halves can be written without a division."""
    for split in (_take_multiples, _divide_each_stride):
        quotient, rest = split(index, divisor)
        for carry in (0, 1, -1):
            if is_within(rest - carry * divisor, divisor):
                return quotient + carry, rest - carry * divisor
    return None


@shared
def exact_quotient(size: Index, divisor: Index) -> Index | None:
    """`size / divisor`, if that leaves nothing over."""
    if divisor == 0:
        return None
    quotient, rest = _long_division(size, divisor)
    return quotient if rest == 0 else None


def _take_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Split off the parts of `index` whose strides are whole multiples of `divisor`."""
    strides, constant = linear_form(index)
    whole = {part: exact_quotient(stride, divisor) for part, stride in strides.items()}
    quotient = total(part * count for part, count in whole.items() if count is not None)
    quotient = quotient + _long_division(constant, divisor)[0]
    return quotient, index - quotient * divisor


def _divide_each_stride(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Split every stride, as a diagonal needs: (n + 1) * i is i rows and i columns."""
    strides, constant = linear_form(index)
    quotient = total(part * _towards_zero(stride, divisor) for part, stride in strides.items())
    quotient = quotient + _long_division(constant, divisor)[0]
    return quotient, index - quotient * divisor


def _towards_zero(stride: Index, divisor: Index) -> Index:
    if at_most(stride, 0):
        return -_long_division(-stride, divisor)[0]
    return _long_division(stride, divisor)[0]


def _long_division(size: Index, divisor: Index) -> tuple[Index, Index]:
    """Some q and r with `size == q * divisor + r`, taking as much as the leading term allows."""
    lead, lead_number = terms(divisor)[0]
    quotient: Index = 0
    seen: set[Monomial] = set()
    while pending := [term for term in terms(size) if term[0] not in seen]:
        monomial, number = pending[0]
        seen.add(monomial)
        if (left := _without(monomial, lead)) is not None:
            step = from_terms([(left, number // lead_number)])
            quotient, size = quotient + step, size - step * divisor
    return quotient, size


def _without(monomial: Monomial, removed: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in removed:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _common_factors(index: Index, divisor: Index) -> list[int]:
    if not isinstance(divisor, int):
        return []
    shared = {math.gcd(number, divisor) for monomial, number in terms(index) if monomial}
    return sorted(shared - {1, divisor}, reverse=True)


def undo_divisions(index: Index) -> Index:
    """Put `d * (a // d) + a % d` back together as `a`."""
    if Remainder not in map(type, factors(index)):  # Only saves time.
        return index
    strides, _ = linear_form(index)
    for part, stride in strides.items():
        if isinstance(part, Remainder):
            quotient = Quotient(part.left, part.right)
            if strides.get(quotient) == stride * part.right:
                return undo_divisions(index + stride * (part.left - part - part.right * quotient))
    return index


def divisions(*indices: Index) -> Iterator[Binary]:
    """The divisions and remainders in `indices` that have to be computed inside a loop."""
    for atom in atoms(*indices):
        if isinstance(atom, Quotient | Remainder) and not atom.is_fixed:
            yield atom
