"""Integer expressions in one normal form, so that equal sizes and addresses compare equal.

An `Index` is a Python int or a polynomial over atoms. The same type describes a tensor's size
(`past + 1`) and an address (`128 * i + j`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import TypeAlias

from regraft.indexing.caching import hashed_once

UNBOUNDED = 2**63


class Expression:
    """An index that is not a plain number."""

    @cached_property
    def _inner_atoms(self) -> list[Atom]:
        return atoms(*(self.parts if isinstance(self, Atom) else factors(self)))

    @cached_property
    def has_signed_symbol(self) -> bool:
        """Whether it, or a bound on it, has a symbol that may be negative."""
        inner = self.parts if isinstance(self, Atom) else factors(self)
        return any(isinstance(each, Expression) and each.has_signed_symbol for each in inner)

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):  # The constant is the last term.
            *varying, (monomial, number) = own = terms(self)
            kept, constant = (own, other) if monomial else (varying, number + other)
            return _from_ordered_terms((*kept, *terms(constant))) if other else self
        return from_terms([*terms(self), *terms(other)])

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):  # Scaling keeps the terms apart and in order.
            if other in (0, 1):
                return self if other else 0
            return _from_ordered_terms(tuple([(x, number * other) for x, number in terms(self)]))
        return from_terms(
            (_multiply(left, right), a * b) for left, a in terms(self) for right, b in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other


class Atom(Expression):
    """A factor that addition and multiplication cannot look into."""

    @property
    def parts(self) -> tuple[Index, ...]:
        """The expressions that this atom is computed from."""
        return ()

    def rebuilt(self, *parts: Index) -> Index:
        """The same operation on other parts, simplified."""
        return self

    def lower_bounds(self) -> Iterable[Index]:
        """Expressions that this atom is never below."""
        return ()

    def upper_bounds(self) -> Iterable[Index]:
        """Expressions that this atom is never above."""
        return ()

    @cached_property
    def magnitude(self) -> int:
        """How far from zero this atom can be, if each symbol is one."""
        sides = self.lower_bounds(), self.upper_bounds()
        return max(1, *(min(map(magnitude, bounds), default=UNBOUNDED) for bounds in sides))

    @cached_property
    def is_fixed(self) -> bool:
        """Whether the value is known before any loop runs or any tensor is read."""
        return all(is_fixed(part) for part in self.parts)

    @cached_property
    def sort_key(self) -> str:
        return str(self)


Index: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Index, ...]
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


@hashed_once
@dataclass(frozen=True)
class Polynomial(Expression):
    """A sum of products of atoms. Arithmetic builds these; `terms` takes them apart."""

    terms: tuple[Term, ...]

    @cached_property
    def _linear_form(self) -> tuple[dict[Index, Index], Index]:
        strides: dict[Index, Index] = {}
        for monomial, number in self.terms:
            varying, fixed = _varying_and_fixed(monomial)
            strides[varying] = strides.get(varying, 0) + fixed * number
        rest = strides.pop(1, 0)
        return strides, rest

    def __str__(self) -> str:
        return format_terms(self.terms, str)


@hashed_once
@dataclass(frozen=True)
class Symbol(Atom):
    """A number known only at run time. `origin` tells apart symbols that share a name."""

    name: str
    origin: Hashable = None
    is_size: bool = field(default=True, compare=False)

    magnitude = 1

    def lower_bounds(self) -> Iterable[Index]:
        return (0,) if self.is_size else ()

    @property
    def has_signed_symbol(self) -> bool:
        return not self.is_size

    def __str__(self) -> str:
        return self.name


@hashed_once
@dataclass(frozen=True)
class Loop(Atom):
    """The counter of a loop, from 0 to `extent - 1`. It is the one at `position` in its `scope`.

    Scope 0 is the nest itself, and the folds in its body have the scopes from 1 on. A loop that a
    schedule or a proof adds for itself has a name for its scope.
    """

    position: int
    extent: Index
    scope: int | str = 0

    is_fixed = False

    @staticmethod
    def named(name: str, extent: Index) -> Loop:
        """A loop that is no part of any description."""
        return Loop(0, extent, name)

    def lower_bounds(self) -> Iterable[Index]:
        return (0,)

    def upper_bounds(self) -> Iterable[Index]:
        return (self.extent - 1,)

    @cached_property
    def has_signed_symbol(self) -> bool:
        return isinstance(self.extent, Expression) and self.extent.has_signed_symbol

    def __str__(self) -> str:
        if isinstance(self.scope, str):
            return f"{self.scope}{self.position or ''}"
        letter = "ijkl"[self.scope] if self.scope < 4 else f"l{self.scope}_"
        return f"{letter}{self.position}"


def terms(index: Index) -> tuple[Term, ...]:
    """`index` as (monomial, coefficient) pairs; the constant has the empty monomial."""
    if isinstance(index, Polynomial):
        return index.terms
    if isinstance(index, Atom):
        return (((index,), 1),)
    assert isinstance(index, int), f"{index!r} is not an index"
    return (((), index),) if index else ()


def from_terms(pairs: Iterable[Term]) -> Index:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    return _from_ordered_terms(tuple(sorted(kept, key=_term_order) if len(kept) > 1 else kept))


def _from_ordered_terms(kept: tuple[Term, ...]) -> Index:
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, coefficient = kept[0]
        if not monomial:
            return coefficient
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return Polynomial(kept)


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    return tuple(sorted(left + right, key=lambda atom: atom.sort_key))


def _term_order(term: Term) -> tuple[int, int, list[str]]:
    monomial, coefficient = term
    return -len(monomial), -abs(coefficient), [atom.sort_key for atom in monomial]


def format_terms(pairs: Iterable[Term], name: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, coefficient in pairs:
        factors = [name(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        plus, minus = (" + ", " - ") if text else ("", "-")
        text += (minus if coefficient < 0 else plus) + "*".join(factors)
    return text or "0"


def product(factors: Iterable[Index]) -> Index:
    return math.prod(factors)


def total(addends: Iterable[Index]) -> Index:
    return from_terms([term for addend in addends for term in terms(addend)])


def factors(index: Index) -> list[Atom]:
    """The atoms that `index` multiplies and adds, without those inside them."""
    return [atom for monomial, _ in terms(index) for atom in monomial]


def atoms(*indices: Index) -> list[Atom]:
    """Every atom in `indices`, at any depth, outer ones first."""
    found: list[Atom] = []
    for index in indices:
        if isinstance(index, Atom):
            found.append(index)
        if isinstance(index, Expression):
            found += index._inner_atoms
    return found


def atom_count(index: Index) -> int:
    return len(atoms(index))


def loops_in(*indices: Index) -> set[Loop]:
    return {atom for atom in atoms(*indices) if isinstance(atom, Loop)}


def outermost_first(loops: Iterable[Loop]) -> list[Loop]:
    return sorted(loops, key=lambda x: (isinstance(x.scope, str), x.scope, x.position))


def is_fixed(index: Index) -> bool:
    return all(atom.is_fixed for atom in factors(index))


def magnitude(index: Index, unbounded: int = UNBOUNDED) -> int:
    """How far from zero `index` can be, if each symbol is one and each free atom `unbounded`."""
    return sum(
        abs(number)
        * math.prod(a.magnitude if a.magnitude < UNBOUNDED else unbounded for a in monomial)
        for monomial, number in terms(index)
    )


def substitute(index: Index, replace: Callable[[Atom], Index | None]) -> Index:
    """`index` with each atom that `replace` knows replaced. Replacements are not revisited."""
    if isinstance(index, int):
        return index
    if isinstance(index, Atom):
        if (replacement := replace(index)) is not None:
            return replacement
        parts = tuple([substitute(part, replace) for part in index.parts])
        return index if parts == index.parts else index.rebuilt(*parts)
    old = factors(index)
    new = [substitute(atom, replace) for atom in old]
    if new == old:
        return index
    in_turn = iter(new)
    return total(product(islice(in_turn, len(x))) * number for x, number in terms(index))


def linear_form(index: Index) -> tuple[dict[Index, Index], Index]:
    """`index` as a stride for each of its varying parts, and what is left, which is fixed."""
    if not isinstance(index, Polynomial):
        return ({}, index) if is_fixed(index) else ({index: 1}, 0)
    strides, rest = index._linear_form
    return strides.copy(), rest


def _varying_and_fixed(monomial: Monomial) -> tuple[Index, Index]:
    varying = tuple([atom for atom in monomial if not atom.is_fixed])
    fixed = tuple([atom for atom in monomial if atom.is_fixed])
    return _from_ordered_terms(((varying, 1),)), _from_ordered_terms(((fixed, 1),))


def stride_of(index: Index, atom: Atom) -> Index:
    """How far `index` moves when `atom`, taken as a variable of its own, grows by one."""
    return linear_form(index)[0].get(atom, 0)
