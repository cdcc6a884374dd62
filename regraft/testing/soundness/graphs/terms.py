"""A small graph as plain data, from which an operator set builds the real one."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from regraft.graph.value import INPUT
from regraft.testing.reference.table import Array
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

Shape = tuple[int, ...]

SYMBOLS = {3: "n", 5: "m", 2: "k"}
"""The sizes that a symbol can stand in for. As primes, they can be told apart in any product."""


@dataclass(frozen=True, eq=False)
class Term:
    """An input, a constant, a literal, a tuple or a call. Its sizes are all numbers."""

    op: str
    operands: tuple["Term", ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    shape: Shape = ()
    dtype: str = ""
    """Empty for anything but a tensor of known shape."""
    fields: tuple[tuple[Shape, str], ...] = ()
    """The shape and the dtype of each result, for a call that has several."""
    value: Any = None
    """A constant's array. For a literal, a number or a shape."""
    name: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_uniform(self) -> bool:
        """Whether it is a constant that has one element throughout."""
        return self.size > 0 and self.value.tobytes() == self.value.flat[:1].tobytes() * self.size

    def item(self, index: int) -> "Term":
        return Term(TUPLE_ITEM, (self,), {"index": index}, *self.fields[index])


def constant(array: Array, name: str = "") -> Term:
    array = np.asarray(array)
    return Term(CONSTANT, shape=array.shape, dtype=str(array.dtype), value=array, name=name)


def tuple_of(terms: Iterable[Term]) -> Term:
    terms = tuple(terms)
    return Term(TUPLE, terms, fields=tuple((each.shape, each.dtype) for each in terms))


def in_order(roots: Iterable[Term]) -> list[Term]:
    """`roots` and all that they are computed from, operands first."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for operand in term.operands:
                visit(operand)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


@dataclass(frozen=True)
class Program:
    """A function of its inputs. A size that is a multiple of one in `symbolic` holds its symbol."""

    outputs: tuple[Term, ...]
    symbolic: tuple[int, ...] = ()
    version: int = 0
    """Which version of the operator set it is written in, if that has versions."""

    @cached_property
    def terms(self) -> list[Term]:
        return in_order(self.outputs)

    @cached_property
    def inputs(self) -> list[Term]:
        return [term for term in self.terms if term.op == INPUT]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The symbols, with the lengths for which the program was made."""
        lengths = {size for term in self.inputs for size in term.shape}
        fixed = {
            size for term in self.terms if term.name and term.op == CONSTANT for size in term.shape
        }
        return {SYMBOLS[size]: size for size in self.symbolic if size in lengths - fixed}

    def written(self, shape: Shape) -> tuple[int | str, ...]:
        """`shape` with a formula, such as "2*n", for each size that is symbolic."""
        return tuple(map(self._formula, shape))

    def _formula(self, size: int) -> int | str:
        factors = []
        for name, length in self.sizes.items():
            while size > 0 and size % length == 0:
                factors.append(name)
                size //= length
        return "*".join([str(size)] * (size != 1) + factors) if factors else size

    @cached_property
    def key(self) -> Hashable:
        """Equal for equal programs."""
        places = {term: at for at, term in enumerate(self.terms)}
        terms = tuple(
            (
                *(term.op, term.shape, term.dtype, repr(term.attrs)),
                tuple(places[each] for each in term.operands),
                np.asarray(term.value).tobytes() if term.op in (CONSTANT, LITERAL) else None,
            )
            for term in self.terms
        )
        return terms, tuple(map(places.get, self.outputs)), tuple(self.sizes), self.version

    @property
    def weight(self) -> tuple[int, ...]:
        """How much there is to read, by which a counterexample is shrunk."""
        leaves = [term for term in self.terms if not term.operands]
        lengths = sum(max(term.size, 1) + term.rank for term in leaves)
        return len(self.terms) + len(self.outputs) + len(self.sizes), lengths
