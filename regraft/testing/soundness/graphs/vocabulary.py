"""What an operator set has to provide, so that graphs can be generated and varied in it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.node import Node
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import (
    SYMBOLS,
    Program,
    Term,
    in_order,
)
from regraft.tvm_helpers.expressions import LITERAL


class Vocabulary(ABC):
    """What it takes to make graphs of one operator set."""

    @abstractmethod
    def version(self, pattern: Node, draws: Draws) -> int:
        """A version of the operator set to write a graph in."""

    @abstractmethod
    def draw(self, site: Site) -> Term:
        """A call that fits the pattern at `site`."""

    @abstractmethod
    def call(
        self, op: str, operands: Sequence[Term], attrs: Mapping[str, Any], version: int
    ) -> Term:
        """A call with its type. Raises `Invalid` if it has none."""

    @abstractmethod
    def any_call(self, draws: Draws, is_root: bool) -> Call:
        """A pattern for some operator, to stand where any computed value may."""

    @abstractmethod
    def user(self, term: Term, version: int) -> Term:
        """A call that reads `term` and does not magnify its rounding errors."""

    @abstractmethod
    def computed(self, term: Term, version: int) -> Term:
        """A constant, as a computation that can be folded."""

    def meant(self, call: Call) -> Call:
        """`call` in this operator set, since `a + b` stands for an operator of each."""
        return call


def surrounded(
    roots: Sequence[Term], vocabulary: Vocabulary, draws: Draws, version: int
) -> Program:
    """A program that returns `roots`. It may give values more users, and make sizes symbolic."""
    inner = [term for term in in_order(roots) if term.dtype and term.op != LITERAL]
    inner = [term for term in inner if term not in roots]
    outputs = []
    for root in roots:
        items = [root.item(at) for at in range(len(root.fields))]
        outputs += items if items and not draws.sometimes("whole tuple", 4) else [root]
    if outputs[0].dtype and draws.sometimes("result has a user", 6):
        outputs[0] = vocabulary.user(outputs[0], version)
    for at in range(draws.vary("others", (0, 0, 0, 1, 1, 2)) if inner else 0):
        term = inner[draws.pick(f"other {at}", range(len(inner)))]
        is_used = draws.sometimes(f"other {at} is used", 2) or not term.operands
        outputs.append(vocabulary.user(term, version) if is_used else term)
    symbolic = draws.vary("symbolic", [()] * 7 + [(3,), (2,), (3, 5), tuple(SYMBOLS)])
    return Program(tuple(outputs), symbolic, version)
